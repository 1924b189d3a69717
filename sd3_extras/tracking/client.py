"""All that is asked of wandb's client. It is imported only when one of these is called."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import wandb

from sd3_extras import Refusal
from sd3_extras.tracking.description import Description
from sd3_extras.tracking.history import EVALUATION, STEP, History, evaluations
from sd3_extras.tracking.offline import last_logged_step

INIT_SECONDS = 20  # how long an outage may hold up a start, unless WANDB_INIT_TIMEOUT says otherwise
FINISH_SECONDS = 60  # and an end, unless WANDB_FINISH_TIMEOUT does
SETTLE_SECONDS = 0.3  # the client can hang on exit while a reply to a failed request is still on its way
# What the client collects by itself may repeat a secret: the command line, the console output, uncommitted changes.
DISCREET = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}
# After training, it would describe the upload in place of the run.
AFTERWARDS = DISCREET | {"x_disable_stats": True, "x_save_requirements": False, "silent": True}
NO_ANSWER = re.compile("timed out|deadline exceeded|while retrying|did not respond", re.IGNORECASE)
DENIED = re.compile(r"\b40[13]\b|permission|credentials", re.IGNORECASE)


class Failure(Refusal):
    """A request to wandb came to nothing."""


class Outage(Failure):
    """The service didn't answer, so that a later try may succeed."""


class Deleted(Failure):
    """wandb never takes the id of a deleted run again."""


@contextmanager
def as_failure(what: str = "wandb didn't take the run") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no base class in common
        time.sleep(SETTLE_SECONDS)
        reason = " ".join(str(error).split())
        if "created and deleted" in reason:
            raise Deleted(f"{what}: it was deleted there. `sd3-benchmark upload --new` makes a new one.") from error
        if isinstance(error, TimeoutError) or NO_ANSWER.search(reason):
            raise Outage(f"{what}: {session().base_url} is down, or can't be reached from here.") from error
        advice = " Check --wandb-entity, or run `wandb login --relogin`." if DENIED.search(reason) else ""
        raise Failure(f"{what}: {reason.rstrip('.')}.{advice}") from error


def session() -> Any:
    """wandb's settings, from its files and environment variables."""
    return wandb.setup().settings


def is_online() -> bool:
    return session().mode not in ("offline", "dryrun", "disabled")


def log_in() -> None:
    """Refuse where there are no credentials. The service needn't be up."""
    try:
        if is_online():
            wandb.login(verify=False)
    except wandb.Error as error:
        raise Refusal(str(error)) from error


def agents_choice() -> dict[str, str]:
    """Under `wandb agent`, the entries of config.json that the agent decides."""
    settings = session()
    if not (settings.sweep_id and settings.run_id):
        return {}
    choice = {"run_id": settings.run_id, "wandb_project_name": settings.project, "wandb_entity": settings.entity}
    return {key: value for key, value in choice.items() if value}


def patience() -> float:
    return float(os.getenv("WANDB_INIT_TIMEOUT", INIT_SECONDS))


def api() -> Any:
    """Making one checks the login with the service."""
    return wandb.Api(timeout=math.ceil(patience()))


def full_entity(entity: str | None) -> str:
    return entity or session().entity or api().default_entity


def runs_in(project: str, entity: str | None, filters: dict[str, Any] | None = None) -> list[Any]:
    """The runs that wandb holds, oldest first, with their config and summary. A project that isn't there has none."""
    with as_failure(f"Can't read the wandb project {project}"):
        try:
            return list(api().runs(f"{full_entity(entity)}/{project}", filters, per_page=100, lazy=False))
        except ValueError as error:
            if "Could not find project" not in str(error):
                raise
            return []


def open_run(description: Description, training: bool) -> Any:
    config = description.config
    arguments = description.for_init()
    chosen = session()
    arguments["name"] = chosen.run_name or arguments["name"]
    arguments["group"] = chosen.run_group or arguments["group"]
    arguments["tags"] += chosen.run_tags or ()
    if not agents_choice():
        arguments |= {"id": config["run_id"], "project": config["wandb_project_name"], "entity": config["wandb_entity"]}
    if is_online():
        api()  # fails in an outage, where `init` would leave the id "in use" for good

    settings: dict[str, Any] = {
        "init_timeout": patience(),
        "finish_timeout": chosen.finish_timeout or FINISH_SECONDS,
        "finish_timeout_raises": True,
    }
    if not training:
        settings |= AFTERWARDS
    elif description.has_secrets:
        settings |= DISCREET
    return wandb.init(**arguments, settings=settings, resume="allow", reinit="create_new")


def last_step_of(run: Any) -> int:
    """-1 if it has none. `run.step` doesn't tell, as it is 0 until the first row after a resume."""
    if run.offline:
        return last_logged_step(Path(run.settings.wandb_dir), run.project, run.id)
    return int(run.summary.get(STEP, -1))


class Connection:
    """An open wandb run that follows a folder. Each method raises Failure."""

    def __init__(self, run_dir: Path, config: dict[str, Any], training: bool) -> None:
        self.run_dir = run_dir
        self.end = config["total_timesteps"]
        description = Description(run_dir, config)
        with as_failure():
            self.run = open_run(description, training)
            self.history = History(run_dir, next_step=last_step_of(self.run) + 1)
            scripts = [] if self.run.disabled else description.scripts()
            for script in scripts:
                copy = shutil.copyfile(script, Path(self.run.dir, script.name))  # `save` alone would make a link
                self.run.save(copy, self.run.dir, policy="now", glob=False)

    def send(self, before: int) -> None:
        """Hand the client the steps before this one that wandb lacks. It sends them in the background."""
        with as_failure():
            for row in self.history.take(before):
                self.run.log(row, step=row[STEP], commit=True)

    def close(self, finished: bool) -> None:
        """A finished run gets its summary again, since syncing an offline start without rows would empty it."""
        with as_failure():
            if finished:
                self.run.summary.update({STEP: self.end, EVALUATION: evaluations(self.run_dir)[self.end]})
            self.run.finish(exit_code=0 if finished else 1)
