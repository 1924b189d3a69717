"""Keep wandb up to date with a run while it trains."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from sd3_extras import folder
from sd3_extras.tracking.client import Connection, Deleted, Failure, Outage
from sd3_extras.tracking.uploading import Place, upload


class Follower:
    """A run at step 0 is refused if wandb rejects it. Any other failure is a warning, and training goes on."""

    def __init__(self, run_dir: Path, config: dict[str, Any], start: int) -> None:
        self.run_dir = run_dir
        self.config = config
        self.start = start
        self.connection: Connection | None = None
        self.worth_another_try = False

    def __enter__(self) -> Self:
        try:
            self.connection = Connection(self.run_dir, self.config, training=True)
        except Failure as failure:
            if self.start == 0 and not isinstance(failure, Outage | Deleted):
                raise
            self.worth_another_try = isinstance(failure, Outage)
            print(f"Warning: {failure} Training goes on.", flush=True)
        return self

    def checkpoint_saved(self, step: int) -> None:
        """The checkpoint's own step waits, since it gains an evaluation if it is, or is made, the run's last."""
        if self.connection:
            with self.warning():
                self.connection.send(before=step)

    def __exit__(self, *error: Any) -> None:
        end = self.config["total_timesteps"]
        finished = folder.is_finished(self.run_dir, end)
        with self.warning():
            if self.connection:
                if finished:
                    self.connection.send(before=end + 1)
                self.connection.close(finished)
            elif finished and self.worth_another_try:
                upload(self.run_dir, Place.of(self.config), before=end + 1)

    @contextmanager
    def warning(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.connection = None  # to send later steps would leave a gap for good
            command = f"sd3-benchmark upload {shlex.quote(str(self.run_dir))}"
            print(f"Warning: {failure} The folder has everything, and `{command}` sends the rest.", flush=True)
