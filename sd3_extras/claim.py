"""Decide whether a run may use its folder, lock it, and record the run's settings and script there."""

import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Any

import filelock

from sd3_extras import Refusal, code, folder
from sd3_extras.script import Script
from sd3_extras.settings import essential, shareable

Config = dict[str, Any]
ELSEWHERE = "Choose another --run-dir."


def spelled_out(value: Any) -> Any:
    """A stand-in for a value that JSON has no type for, which is the same in every process."""
    if hasattr(value, "tolist"):  # numpy's and PyTorch's numbers and arrays
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return re.sub(r" at 0x\w+>", ">", str(value))


def as_recorded(value: Any) -> Any:
    """A setting as it reads back from config.json."""
    return json.loads(json.dumps(value, default=spelled_out))


def describe(args: Any, script: Script) -> Config:
    """The content of config.json for a new run."""
    config = {"format_version": folder.FORMAT_VERSION, "algorithm": script.algorithm, "run_id": secrets.token_hex(4)}
    return as_recorded(config | asdict(args))


def recorded_config(run_dir: Path) -> Config | None:
    """The config.json of the run in the folder, and None if there is no run yet."""
    if not run_dir.is_file() and {path.name for path in run_dir.glob("*")} <= {".lock", "config.json.tmp"}:
        return None
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        version = config["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{run_dir} holds something that isn't a run. {ELSEWHERE}") from error
    if version != folder.FORMAT_VERSION:
        raise Refusal(f"{run_dir} has format version {version}. Upgrade sd3-rl to resume it.")
    return config


def differences(old: Config, new: Config) -> str:
    changed = [key for key in essential(new) if key != "total_timesteps" and old.get(key, new[key]) != new[key]]
    return "; ".join(f"{key} {shareable(old)[key]}, not {shareable(new)[key]}" for key in changed)


def inspect(run_dir: Path, config: Config, script: Script) -> bool:
    """Whether the folder holds this run, finished. Refuse a folder whose results this run can't continue."""
    old = recorded_config(run_dir)
    if old is None:
        return False
    ended = folder.is_finished(run_dir, old["total_timesteps"])
    resumable = (run_dir / "checkpoint.pt").exists()
    has_weights = (run_dir / "model.pt").exists()
    evaluations = folder.read_table(run_dir, "eval.csv")
    got_somewhere = len(evaluations.splitlines()) > 1 + len(folder.rows_at(evaluations, 0))

    if differences(old, config) and (resumable or has_weights or got_somewhere):
        raise Refusal(f"{run_dir} has {differences(old, config)}. Keep its settings, or choose another --run-dir.")
    scripts = folder.trained_by(run_dir, old["algorithm"])
    if ended and scripts and code.identity(script.source) not in scripts:
        raise Refusal(f"Other code trained {run_dir}, and the folder has a copy of it. {ELSEWHERE}")
    if ended and old["total_timesteps"] == config["total_timesteps"]:
        return True
    if (ended or has_weights) and not resumable:
        raise Refusal(f"{run_dir} can't go on without its checkpoint.pt. {ELSEWHERE}")
    return False


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Make the folder and hold its lock. If it is still empty at the end, leave no trace of it."""
    new_folders = [path for path in [run_dir, *run_dir.parents] if not path.exists()]
    lock_file = run_dir / ".lock"
    lock = filelock.FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        advice = f"Stop it, or choose another --run-dir. If none is, remove {lock_file}."
        raise Refusal(f"Another process is training in {run_dir}. {advice}") from error
    except OSError as error:
        raise Refusal(f"Can't write to {run_dir}: {error.strerror}. {ELSEWHERE}") from error
    try:
        yield
    finally:
        lock.release()
        if new_folders and not (run_dir / "config.json").exists():
            lock_file.unlink(missing_ok=True)
            with suppress(OSError):  # another run may have begun beside this one
                for path in new_folders:
                    path.rmdir()


def clear(run_dir: Path, algorithm: str) -> None:
    """Remove what an attempt that reached no checkpoint wrote, but for config.json, which marks the folder as a run."""
    tables = [run_dir / name for name in folder.HEADERS]
    events = run_dir.glob("events.out.tfevents.*")
    for path in [*tables, *events, *folder.snapshots(run_dir).values(), *folder.script_copies(run_dir, algorithm)]:
        path.unlink(missing_ok=True)


def record(run_dir: Path, config: Config, script: Script) -> None:
    """Write the settings of this start, and the script if the folder has no copy of this code."""
    libraries = ("torch", "gymnasium", "mujoco")
    config["versions"] = {name: getattr(sys.modules.get(name), "__version__", None) for name in libraries}
    folder.write(run_dir / "config.json", json.dumps(config, indent=2).encode())

    copies = folder.script_copies(run_dir, script.algorithm)
    if code.fingerprint(script.source) not in [code.fingerprint(path.read_bytes()) for path in copies]:
        if copies and code.identity(script.source) not in folder.trained_by(run_dir, script.algorithm):
            print("Warning: other code has trained this run so far. The folder keeps a copy of both.")
        name = f"{script.path.stem}.{len(copies) + 1}.py" if copies else f"{script.path.stem}.py"
        folder.write(run_dir / name, script.source)
