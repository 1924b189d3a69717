"""Send a run to wandb."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sd3_extras import Refusal
from sd3_extras.settings import shareable


def log_in() -> None:
    import wandb

    try:
        wandb.login()
    except wandb.Error as error:
        raise Refusal(str(error)) from error


@contextmanager
def tracked(run_dir: Path, config: dict[str, Any]) -> Iterator[Any]:
    """The run in wandb. The script's Logger calls its `log` with scalars and their `global_step`."""
    import wandb

    place = {"project": config["wandb_project_name"], "entity": config["wandb_entity"], "id": config["run_id"]}
    with wandb.init(**place, name=run_dir.name, config=shareable(config), resume="allow") as run:
        for script in run_dir.glob(f"{config['algorithm']}*.py"):
            run.save(script, run_dir, policy="now", glob=False)
        yield run
