"""Read a folder's TensorBoard event files as TensorBoard does, also while they grow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import SessionLog


class Point(NamedTuple):
    tag: str
    step: int
    value: float
    wall_time: float


class EventReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loaders: dict[Path, LegacyEventFileLoader] = {}

    def new_events(self) -> Iterator[Any]:
        """Those not read yet, with the files in the order in which they were begun."""
        begun = {}
        for path in set(self.folder.glob("*tfevents*")) - self.loaders.keys():
            first = next(LegacyEventFileLoader(str(path)).Load(), None)
            if first is not None:
                begun[path] = first.wall_time
        for path in sorted(begun, key=begun.__getitem__):
            self.loaders[path] = LegacyEventFileLoader(str(path))
        for loader in self.loaders.values():
            yield from loader.Load()

    def points_after(self, earlier: list[Point]) -> list[Point]:
        """The earlier points and the new ones, without those that a resumed run does again."""
        points = list(earlier)
        for event in self.new_events():
            if event.session_log.status == SessionLog.START:
                points = [point for point in points if point.step < event.step]
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points.append(Point(value.tag, event.step, value.simple_value, event.wall_time))
        return points
