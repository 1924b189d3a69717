"""What `sd3-benchmark speed` times, as it tells its workers."""

from pathlib import Path
from typing import Literal, NamedTuple

PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}
Speedup = Literal["sweep", "onednn", "small-products", "replay", "shared-scratch", "denormals"]
WITHOUT = "ours without "


class Case(NamedTuple):
    algorithm: str
    script: Path
    env_id: str
    flags: list[str]
    resume: Path | None
