"""A training script as sd3_extras sees it."""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Script:
    """The names that are asked of a script are listed in docs/baseline.md."""

    names: dict[str, Any]  # its globals

    @property
    def path(self) -> Path:
        return self.names["SCRIPT"]

    @property
    def source(self) -> bytes:
        return self.names["SOURCE"]

    @property
    def algorithm(self) -> str:
        return self.path.stem.removesuffix("_continuous")

    @property
    def error(self) -> type[Exception]:
        return self.names["RunError"]

    def make_env(self, args: Any) -> Any:
        return self.names["make_env"](args)

    def is_the_program(self) -> bool:
        """Whether Python was started on the script itself, so that no caller or debugger can have changed it."""
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        outermost = [file for file in files if file != "<frozen runpy>"][-1]  # runpy is how `python -m` starts
        return Path(outermost) == self.path and sys.gettrace() is None
