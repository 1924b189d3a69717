"""The same numbers, faster."""

from typing import Any


def speed_up(agent: Any, args: Any, script: Any) -> str:
    return "Speed-ups: none."
