"""Which settings define an experiment, and which of them may be shown to others."""

import re
from typing import Any

# These don't change what a run learns, beyond rounding and the stream of random numbers.
INCIDENTAL = re.compile(
    "format_version|run_id|run_dir|versions|checkpoint_minutes|snapshot_frequency|speedups|cuda|threads|track|wandb_.*"
)
SECRET = re.compile(r"(^|_)(token|secret|password|passwd|passphrase|credentials?|auth|authorization|apikey|key)(_|$)")
HIDDEN = "***"


def essential(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not INCIDENTAL.fullmatch(key)}


def looks_secret(key: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()
    return SECRET.search(snake_case) is not None


def shareable(value: Any) -> Any:
    """Settings without the values of keys that look secret, at any depth."""
    if isinstance(value, dict):
        return {key: HIDDEN if looks_secret(str(key)) else shareable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    return value
