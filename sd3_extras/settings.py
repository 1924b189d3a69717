"""Which settings define an experiment, and which of them may be shown to others."""

import re
from typing import Any

# These don't change what a run learns, beyond rounding and the stream of random numbers.
INCIDENTAL = re.compile(
    "format_version|run_id|run_dir|versions|checkpoint_minutes|snapshot_frequency|speedups|cuda|threads|track|wandb_.*"
)
SECRET = re.compile(
    r"(token|secrets?|passw(or)?ds?|passphrase|credentials?|apikey|(^|_)(auth|authorization|cookie|pwd|keys?))(_|$)"
)
# Here "key" means an entry of a dictionary.
DICTIONARY_KEY = re.compile(r"(obs|observation|state|action|reward|cost|goal|info|success|image|pixel|camera)s?_keys?")
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_PARAMETER = re.compile(r"(?<=[?&])(?P<key>[\w.-]+)=[^&#\s]*")
HIDDEN = "***"


def essential(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not INCIDENTAL.fullmatch(key)}


def looks_secret(key: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()
    return SECRET.search(DICTIONARY_KEY.sub("", snake_case)) is not None


def shareable_parameter(parameter: re.Match[str]) -> str:
    return f"{parameter['key']}={HIDDEN}" if looks_secret(parameter["key"]) else parameter.group()


def shareable(value: Any, key: str = "") -> Any:
    """Settings without the values of keys that look secret, at any depth, and without the logins in addresses."""
    if value is None or isinstance(value, bool):
        return value
    if looks_secret(key):
        return HIDDEN
    if isinstance(value, dict):
        return {name: shareable(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if isinstance(value, str):
        return URL_PARAMETER.sub(shareable_parameter, URL_LOGIN.sub(HIDDEN, value))
    return value
