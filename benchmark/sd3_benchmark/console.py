"""What every command prints through: notes, and output that outlives its reader."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


class Outlet:
    """A stream that falls silent once its reader has gone, as after `| head`, so that the work goes on."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except BrokenPipeError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)


@contextmanager
def outlets() -> Iterator[None]:
    with redirect_stdout(cast(TextIO, Outlet(sys.stdout))), redirect_stderr(cast(TextIO, Outlet(sys.stderr))):
        yield
