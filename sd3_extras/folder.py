"""The files of a run folder (docs/run-folder.md), and what they say about the run."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sd3_extras.code import identity

FORMAT_VERSION = 1
HEADERS = {"timing.csv": "step,seconds\n", "eval.csv": "step,episode,return,length\n"}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash at any moment leaves either the old one or the new one."""
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_name(f"{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # a failed write names no file
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def read_table(folder: Path, name: str) -> str:
    """The text of eval.csv or timing.csv."""
    path = folder / name
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else HEADERS[name]


def rows_at(table: str, step: int) -> list[str]:
    """The lines of a table at one step. A line that was cut short has no line end, and doesn't count."""
    return re.findall(rf"(?<=\n){step},.*\n", table)


def has_evaluation(table: str, step: int) -> bool:
    """Whether the text of eval.csv has a whole evaluation at this step: as many episodes as the first one had."""
    return len(rows_at(table, step)) >= max(1, len(rows_at(table, 0)))


def is_finished(folder: Path, total_timesteps: int) -> bool:
    return has_evaluation(read_table(folder, "eval.csv"), total_timesteps)


def script_copies(folder: Path, algorithm: str) -> list[Path]:
    """Each version of the script that has trained the run. Any other Python file in the folder is its user's."""
    name = re.compile(rf"{re.escape(algorithm)}(_continuous)?(\.\d+)?\.py")
    return sorted(path for path in folder.glob("*.py") if name.fullmatch(path.name))


def trained_by(folder: Path, algorithm: str) -> set[str]:
    """The `code.identity` of each script that has trained the run."""
    return {identity(path.read_bytes()) for path in script_copies(folder, algorithm)}


def snapshots(folder: Path) -> dict[int, Path]:
    paths = [path for path in folder.glob("snapshots/*.pt") if path.stem.isdecimal()]
    return dict(sorted((int(path.stem), path) for path in paths))
