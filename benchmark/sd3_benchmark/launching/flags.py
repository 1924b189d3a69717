"""The flags that go on to the scripts: what each sets, and which script has it."""

import ast
import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sd3_benchmark import BenchmarkError
from sd3_extras.settings import shareable


@dataclass
class Flag:
    """One flag with its values, as it was typed."""

    words: list[str]

    @classmethod
    def swept(cls, name: str, value: str) -> Flag:
        """From a swept value, which is true or false, JSON, or one or more words."""
        name = name.replace("_", "-")
        if value.lower() in ("true", "false"):
            return cls([f"--{name}" if value.lower() == "true" else f"--no-{name}"])
        values = [value] if value.lstrip().startswith("{") else value.split()
        return cls([f"--{name}", *values])

    @property
    def option(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def values(self) -> list[str]:
        return self.words[0].split("=", 1)[1:] + self.words[1:]

    @property
    def setting(self) -> str:
        """Its name in config.json."""
        return self.option.removeprefix("--").replace("-", "_").removeprefix("no_")

    def fits(self, settings: set[str] | None) -> bool:
        field = self.setting.partition(".")[0]
        return settings is None or field in settings or f"no_{field}" in settings

    def shown(self) -> Flag:
        """Without secrets."""
        return Flag([self.option, *(shareable_word(value, self.setting) for value in self.values)])


def shareable_word(word: str, setting: str) -> str:
    try:
        value = json.loads(word)
    except ValueError:
        return shareable(word, setting)
    shown = shareable(value, setting)
    return word if shown == value else json.dumps(shown)


def split_flags(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if re.match(r"--\w", word):
            flags.append(Flag([word]))
        elif flags:
            flags[-1].words.append(word)
        else:
            raise BenchmarkError(f"{word} belongs to no flag. See --help.")
    return flags


def whole_number(flags: Sequence[Flag], setting: str, default: int) -> int:
    """The last value given. One that is no number is left for the script to refuse."""
    values = [value.replace("_", "") for flag in flags if flag.setting == setting for value in flag.values]
    return int(values[-1]) if values and values[-1].isdecimal() else default


def settings_of(script: Path) -> set[str] | None:
    """The fields of a script's `Args`, read without running it. None if the file alone doesn't tell."""
    try:
        tree = ast.parse(script.read_bytes(), script)
    except (SyntaxError, ValueError) as error:
        raise BenchmarkError(f"{script} isn't valid Python: {error}") from error
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    settings = set()
    pending = ["Args"]
    while pending:
        definition = classes.pop(pending.pop(), None)
        if definition is None:
            return None
        settings |= {ast.unparse(node.target) for node in definition.body if isinstance(node, ast.AnnAssign)}
        pending += [ast.unparse(base) for base in definition.bases]
    return settings


def refuse_unknown(flags: Sequence[Flag], settings_by_script: Sequence[set[str] | None]) -> None:
    for flag in flags:
        if not any(flag.fits(settings) for settings in settings_by_script):
            known = {setting for settings in settings_by_script for setting in settings or ()}
            near = difflib.get_close_matches(flag.setting, known, 1)
            advice = f"Did you mean --{near[0].replace('_', '-')}?" if near else "See a script's --help."
            raise BenchmarkError(f"None of the algorithms has {flag.option}. {advice}")
