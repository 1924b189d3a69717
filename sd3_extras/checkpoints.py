"""Write a run's checkpoints, and take a folder and an agent back to the last one."""

import copy
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sd3_extras import Refusal, folder
from sd3_extras.environment import stateful_wrappers
from sd3_extras.script import Script
from sd3_extras.state import State
from sd3_extras.state.packing import Packer, on_cpu

UNREADABLE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, RuntimeError, EOFError, ValueError)


def save_tensors(path: Path, content: Any) -> None:
    with folder.replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # PyTorch fails again as it closes a file that it couldn't write
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise


def load_tensors(path: Path) -> Any:
    """A file's content, mapped into memory, once the checksums that `torch.save` wrote have been found right."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged_member = archive.testzip()
        if damaged_member:
            raise zipfile.BadZipFile(f"wrong checksum of {damaged_member}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except UNREADABLE as error:
        reason = str(error).partition("\n")[0]
        raise Refusal(f"{path} is damaged ({reason}). Restore it from a backup.") from error


def roll_back(run_dir: Path, checkpoint: dict[str, Any]) -> None:
    """Take out of the folder all that came after the checkpoint. eval.csv goes last, as it marks a run finished."""
    step = checkpoint["steps"]
    for later_step, path in folder.snapshots(run_dir).items():
        if later_step > step:
            path.unlink()
    save_tensors(run_dir / "model.pt", checkpoint["agent"])

    # A run's last evaluation follows its last checkpoint, and so is in the folder alone.
    tables = checkpoint["tables"]
    evaluated = folder.has_evaluation(folder.read_table(run_dir, "eval.csv"), step)
    for name in folder.HEADERS:
        text = tables[name]
        if evaluated and not folder.rows_at(text, step):
            text += "".join(folder.rows_at(folder.read_table(run_dir, name), step))
        folder.write(run_dir / name, text.encode())


def cpu_values(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return {key: on_cpu(value) if isinstance(value, Tensor) else value for key, value in mapping.items()}


def load_weights(agent: nn.Module, weights: Any, script: Script) -> None:
    """Give a new agent on the CPU the content of model.pt or of a snapshot."""
    State(script, "cpu", {"agent": agent}, for_acting=True).load(getattr(weights, "attributes", {}))
    agent.load_state_dict(weights)


class Checkpoints:
    """All that changes in training. A checkpoint falls between episodes, so it needs no simulator or random state."""

    def __init__(self, args: Any, script: Script, agent: nn.Module, buffer: Any, env: gym.Env) -> None:
        """Name at once what can't be saved."""
        self.args = args
        self.agent = agent
        self.buffer = buffer
        self.warned: set[str] = set()

        # The rows are saved apart, so that only those in use are.
        has_rows = isinstance(getattr(buffer, "rows", None), Tensor) and hasattr(buffer, "steps")
        self.rows = buffer.rows if has_rows else None
        elsewhere = {"rows": self.rows} if has_rows else {}
        owners = stateful_wrappers(env)
        device = "cuda" if args.cuda else "cpu"
        self.state = State(script, device, {"agent": agent, "buffer": buffer} | owners, elsewhere)
        self.acting_state = State(script, device, {"agent": agent}, {"buffer": buffer} | elsewhere, for_acting=True)
        self.warn_of_gaps(self.state.at_the_start)

    def warn(self, problem: str) -> None:
        problem = re.sub(r"\[\d+\]", "[i]", problem)  # once for all the items of a list
        if problem not in self.warned:
            print(f"Warning: {problem}", flush=True)
            self.warned.add(problem)

    def warn_of_gaps(self, packer: Packer) -> None:
        for path in packer.unsaved:
            self.warn(f"checkpoints can't hold {path}, so a resumed run won't get it back.")
        scheduled = [scheduler.optimizer for scheduler in packer.found(LRScheduler).values()]
        for path, optimizer in packer.found(Optimizer).items():
            if "initial_lr" in optimizer.param_groups[0] and optimizer not in scheduled:
                self.warn(f"the scheduler of {path} isn't kept on the agent, so a resumed run restarts it.")

    def weights(self) -> dict[str, Any]:
        """The agent's `state_dict`. What else it may need to act, such as a normaliser, rides along as `attributes`."""
        weights = self.agent.state_dict()
        weights.update(cpu_values(weights))
        vars(weights)["attributes"] = self.acting_state.packer().packed
        return weights

    def save(self, step: int, seconds: float) -> None:
        if not all(parameter.isfinite().all() for parameter in self.agent.parameters()):
            raise Refusal("NaN or infinity in the weights.")
        run_dir = self.args.run_dir
        packer = self.state.packer()
        self.warn_of_gaps(packer)
        moments = [optimizer.state_dict()["state"] for optimizer in packer.found(Optimizer).values()]
        checkpoint = {
            "agent": self.weights(),
            "state": packer.packed,
            "optimizers": [{index: cpu_values(values) for index, values in state.items()} for state in moments],
            "steps": step,
            "seconds": seconds,
            "tables": {name: folder.read_table(run_dir, name) for name in folder.HEADERS},
        }
        if self.rows is not None:
            in_use = max(int(self.buffer.steps), int(getattr(self.buffer, "size", 0)))
            checkpoint["rows"] = torch.from_dlpack(self.rows[:in_use].cpu())  # no copy, and none of the other rows
        save_tensors(run_dir / "checkpoint.pt", checkpoint)
        save_tensors(run_dir / "model.pt", checkpoint["agent"])

    def load(self, checkpoint: dict[str, Any]) -> None:
        dropped = self.state.load(checkpoint.get("state", {}))
        try:
            self.agent.load_state_dict(checkpoint["agent"])
            if "rows" in checkpoint and self.rows is not None:
                self.rows[: len(checkpoint["rows"])] = checkpoint["rows"]
        except RuntimeError as error:
            advice = "Resume with the script that its folder has a copy of, or choose another --run-dir."
            raise Refusal(f"The checkpoint's networks or buffer don't fit this script. {advice}") from error
        for path in dropped:
            self.warn(f"this script has no place for the checkpoint's {path}.")
        if "state" not in checkpoint:
            self.migrate(checkpoint)

    def migrate(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of release 0.1 has no `state`, and its other keys say what that would hold."""
        optimizers = self.state.at_the_start.found(Optimizer).values()
        for optimizer, moments in zip(optimizers, checkpoint["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(moments)})
        self.buffer.steps = checkpoint["steps"]
        self.buffer.size.fill_(len(checkpoint["rows"]))
        if hasattr(self.agent, "updates"):
            self.agent.updates = max(0, checkpoint["steps"] - self.args.learning_starts)  # type: ignore[assignment]
