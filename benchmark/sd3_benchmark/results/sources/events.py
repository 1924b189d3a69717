"""Read a folder of TensorBoard's event files."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Series
from sd3_benchmark.results.sources.result import LeftOut
from sd3_extras.events import EventReader, Point


def first_text(folder: Path, tag: str) -> str:
    """The text that was logged under this tag before any scalar, if there is one."""
    for event in EventReader(folder).new_events():
        for value in event.summary.value:
            if value.tag == f"{tag}/text_summary":
                return value.tensor.string_val[0].decode(errors="replace")
            if value.HasField("simple_value"):
                return ""
    return ""


@dataclass
class Scalars:
    folder: Path
    points: list[Point] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Scalars:
        return cls(folder, EventReader(folder).points_after([]))

    @property
    def last_step(self) -> int:
        return max((point.step for point in self.points), default=0)

    def clock(self) -> Series:
        steps = np.array([point.step for point in self.points])
        times = np.array([point.wall_time for point in self.points])
        return Series.of_means(steps, times - times.min())

    def binned(self, tag: str, width: int, end: int) -> Series:
        """Every `width` steps and at `end`: the mean of the values since the last such step, or else the last mean."""
        points = [point for point in self.points if point.tag == tag and point.step <= end]
        if not points:
            tags = ", ".join(sorted({point.tag for point in self.points if point.step <= end})) or "none"
            raise LeftOut(f"it logs no {tag}. Its scalars are: {tags}")
        steps = np.array([point.step for point in points])
        values = np.array([point.value for point in points])
        if not np.isfinite(values).all():
            step = steps[~np.isfinite(values)][0]
            raise BenchmarkError(f"{self.folder} logs NaN or infinity as {tag} at step {step}. Leave the folder out.")
        grid = np.append(np.arange(0, end, width), end)
        means = Series.of_means(grid[np.searchsorted(grid, steps)], values)
        grid = grid[grid >= means.steps[0]]
        latest = np.searchsorted(means.steps, grid, side="right") - 1
        return Series(grid, means.values[latest])
