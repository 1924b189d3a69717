"""Find the run folders and the files among the places that a user names."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results.runs import Run
from sd3_extras.folder import HEADERS


def is_our_config(path: Path) -> bool:
    return b'"format_version"' in path.read_bytes()


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    event_folders: list[Path] = field(default_factory=list)  # other code's TensorBoard logs
    files: list[Path] = field(default_factory=list)
    seen: dict[Path, bool] = field(default_factory=dict)  # whether each place visited holds results

    def take(self, folder: Path, names: set[str]) -> bool:
        """Take a folder that has these files, if it is a run's."""
        if "config.json" in names and ("eval.csv" in names or is_our_config(folder / "config.json")):
            self.runs.append(Run(folder))
        elif not names.isdisjoint(HEADERS):
            note(f"Left out {folder}: it has a run's tables, but not its config.json.")
        elif any("tfevents" in name for name in names):
            self.event_folders.append(folder)
        else:
            return False
        return True

    def visit(self, folder: Path, real: Path) -> bool:
        """Take every run in and below a folder, whose path without links is `real`. Say whether there is any."""
        if real in self.seen:
            return self.seen[real]
        self.seen[real] = False
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        self.seen[real] = self.take(folder, {entry.name for entry in entries})
        for entry in entries:
            if entry.is_dir():
                below = Path(entry).resolve() if entry.is_symlink() else real / entry.name
                if not real.is_relative_to(below) and self.visit(Path(entry), below):
                    self.seen[real] = True
        return self.seen[real]


def search(places: Iterable[Path]) -> Found:
    """What is in and below the given places, each thing once. A file counts only where it is named."""
    found = Found()
    for place in places:
        real = place.resolve()
        if place.is_file():
            if real not in found.seen:
                found.files.append(place)
            found.seen[real] = True
        elif not (place.is_dir() and found.visit(place, real)):
            raise BenchmarkError(f"There is no run folder in {place}.")
    return found
