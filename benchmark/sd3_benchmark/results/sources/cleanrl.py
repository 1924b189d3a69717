"""Read the folder that one of CleanRL's scripts leaves under runs/."""

import json
import re
from pathlib import Path
from typing import Any

from sd3_benchmark.results.labels import Setup
from sd3_benchmark.results.sources.events import Scalars, first_text
from sd3_benchmark.results.sources.result import EVALUATION, TRAINING, LeftOut, Result

INCIDENTAL = {"torch_deterministic", "capture_video", "save_model", "upload_model", "hf_entity"}
LOG_INTERVAL = 100  # steps between the off-policy scripts' logs; the on-policy ones log once per rollout


def parse(text: str) -> Any:
    """A number where the text is one, with 25000.0 the same as 25000."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_config(folder: Path) -> dict[str, Any]:
    """The settings, from the Markdown table that each script logs first."""
    table = dict(re.findall(r"^\|(\w+)\|(.*)\|$", first_text(folder, "hyperparameters"), re.MULTILINE))
    config = {key: parse(text) for key, text in table.items() if key not in INCIDENTAL | {"param"}}
    named = "exp_name" in table and "env_id" in table
    if not (named and isinstance(config.get("seed"), int) and isinstance(config.get("total_timesteps"), int)):
        raise LeftOut("its TensorBoard logs are neither ours nor CleanRL's. Give its results as a CSV file")
    del config["exp_name"]
    return config | {"algorithm": table["exp_name"], "env_id": table["env_id"]}


def read(folder: Path, config: dict[str, Any], metric: str, width: int, at_step: int | None) -> Result:
    if metric == EVALUATION:  # after --save-model that tag exists, but it counts episodes where others count steps
        raise LeftOut(f"CleanRL doesn't evaluate while it trains. To compare training returns, add --metric {TRAINING}")
    scalars = Scalars.read(folder)
    total = config["total_timesteps"]
    end = total if at_step is None else at_step
    interval = max(LOG_INTERVAL, config.get("num_steps", 0) * config.get("num_envs", 1))
    if end > min(total, scalars.last_step + interval):
        raise LeftOut(f"it stops at step {scalars.last_step}, before {end}")
    return Result(folder, Setup(config, origin="CleanRL"), scalars.binned(metric, width, end), scalars.clock)
