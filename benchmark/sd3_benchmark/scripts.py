"""Find and import training scripts: ours by algorithm, and a user's by path."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from sd3_benchmark import BenchmarkError

ALGORITHMS = {"ddpg": "DDPG", "sd2": "SD2", "td3": "TD3", "td3k": "TD3-K", "sac": "SAC", "sd3": "SD3"}
# By place rather than through sys.path, which in a notebook may start with a run folder and its copy of the script.
HOME = next(folder for folder in Path(__file__).resolve().parents if (folder / "sd3_continuous.py").exists())


def find_script(name: str) -> Path:
    path = HOME / f"{name}_continuous.py" if name in ALGORITHMS else Path(name).absolute()
    if path.suffix != ".py" or not path.is_file():
        raise BenchmarkError(f"{name} is neither a script file nor one of {', '.join(ALGORITHMS)}.")
    return path


def algorithm_of(script: Path) -> str:
    return script.stem.removesuffix("_continuous")


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:8]


def import_script(path: Path) -> ModuleType:
    name = f"_script_{digest(bytes(path.resolve()) + path.read_bytes())}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it, as when it runs
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
