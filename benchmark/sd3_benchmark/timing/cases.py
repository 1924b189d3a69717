"""What `sd3-benchmark speed` times, as it tells its workers."""

from pathlib import Path
from typing import NamedTuple

PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}


class Case(NamedTuple):
    algorithm: str
    script: Path
    env_id: str
    flags: list[str]
    resume: Path | None
