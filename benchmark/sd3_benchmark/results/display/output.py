"""Write a comparison's files over those of an earlier one, and touch nothing else."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note

RECORD = ".compare-checksums"  # of the files that the last comparison wrote
# Some comparisons write these, and others don't.
OCCASIONAL = re.compile(r"(iqm|improvement|paper|solved|aggregates|curves-\d+-.+)\.(csv|tex|png|pdf)")


def entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def clear_leftovers(out: Path, current: Collection[str]) -> None:
    """Remove what would pass for part of this comparison, if it is as the last one wrote it. Otherwise name it."""
    record = out / RECORD
    ours = record.read_text(encoding="utf-8", errors="replace").splitlines() if record.exists() else []
    for path in sorted(out.iterdir()):
        if path.name in current or not OCCASIONAL.fullmatch(path.name) or not path.is_file():
            continue
        if entry(path.name, path.read_bytes()) in ours:
            path.unlink()
        else:
            note(f"{path} isn't part of this comparison.")


def write_all(out: Path, files: dict[str, bytes], inputs: Collection[Path]) -> None:
    for name in files:
        if (out / name).exists() and any((out / name).samefile(path) for path in inputs):
            raise BenchmarkError(f"{out / name} is an input, and would be overwritten. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    clear_leftovers(out, files)
    (out / RECORD).write_text("".join(f"{entry(name, files[name])}\n" for name in files), encoding="utf-8")
    for name, content in files.items():
        (out / name).write_bytes(content)
