"""Which wandb run belongs to a folder, and sending a folder that isn't training."""

import json
import math
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sd3_extras import folder
from sd3_extras.tracking import client
from sd3_extras.tracking.history import EVALUATION, STEP, evaluations

PLACE_KEYS = ("wandb_project_name", "wandb_entity")


class Place(NamedTuple):
    project: str
    entity: str | None

    @classmethod
    def of(cls, config: dict[str, Any], project: str | None = None, entity: str | None = None) -> Place:
        """Where config.json says that the run goes, unless another project or entity is named."""
        return cls(project or config.get("wandb_project_name", "sd3-rl"), entity or config.get("wandb_entity"))


def inherited(old: dict[str, Any], args: Any) -> dict[str, Any]:
    """What a start keeps of the last one's config.json: the id, and the project and entity unless flags name others."""
    unnamed = [key for key in PLACE_KEYS if getattr(args, key, None) == getattr(type(args), key, None)]
    return {key: old[key] for key in ["run_id", *unnamed] if key in old}


def logged_alone(run_dir: Path, config: dict[str, Any], place: Place) -> str | None:
    """A script that runs alone doesn't record its wandb run's id. Find it by its settings and its last evaluation."""
    if not (config.get("track") and client.is_online()):
        return None
    end = config["total_timesteps"]
    final_return = evaluations(run_dir).get(end, math.nan)
    sent = {key: value for key, value in config.items() if key != "env_kwargs"}
    for run in client.runs_in(*place, filters={"config.run_dir": config["run_dir"]}):
        summary = run.summary_metrics
        same_settings = "run_id" not in run.config and sent.items() <= run.config.items()
        if same_settings and summary.get(STEP) == end and math.isclose(summary[EVALUATION], final_return):
            return run.id
    return None


def upload(run_dir: Path, place: Place, before: int, new: bool = False) -> None:
    """Send what wandb lacks of the steps before this one, and have config.json say where. Raises `client.Failure`."""
    path = run_dir / "config.json"
    config = json.loads(path.read_bytes())
    if new or "run_id" not in config:
        found = None if new else logged_alone(run_dir, config, place)
        config["run_id"] = found or secrets.token_hex(4)
        folder.write(path, json.dumps(config, indent=2).encode())

    sent = config | dict(zip(PLACE_KEYS, place, strict=True)) | client.agents_choice()
    connection = client.Connection(run_dir, sent, training=False)
    finished = False
    try:
        connection.send(before)
        finished = before > config["total_timesteps"]
    finally:
        connection.close(finished)
    if sent != config:
        with suppress(OSError):  # someone else's folders can be published too
            folder.write(path, json.dumps(sent, indent=2).encode())
