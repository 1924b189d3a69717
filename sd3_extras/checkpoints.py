"""Write a run's checkpoints, and take a folder and an agent back to the last one."""

import copy
import pickle
import zipfile
import zlib
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sd3_extras import Refusal, folder
from sd3_extras.environment import wrappers
from sd3_extras.script import Script
from sd3_extras.state import Packer, Unpacker


def save_tensors(path: Path, content: Any) -> None:
    try:
        with folder.replacing(path) as file:
            torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)
    except (OSError, RuntimeError) as error:  # PyTorch reports a full disk as either
        raise Refusal(f"Can't write {path}: {error}\nIf the disk is full, make room and resume.") from error


def load_tensors(path: Path) -> Any:
    """A file's content, mapped into memory, once the checksums that `torch.save` wrote have been found right."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged_member = archive.testzip()
        if damaged_member:
            raise zipfile.BadZipFile(f"wrong checksum of {damaged_member}")
        return torch.load(path, weights_only=True, mmap=True)
    except (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise Refusal(f"{path} is damaged ({str(error).splitlines()[0]}). Restore it from a backup.") from error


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


def load_attributes(agent: nn.Module, checkpoint: dict[str, Any], script: Script) -> None:
    """For an agent that only acts: what it kept beside its weights, as far as that loads without the rest of a run."""
    unpacker = Unpacker(script, "cpu", {"agent": agent})
    for name, packed in checkpoint.get("state", {}).get("agent", {}).items():
        with suppress(Refusal, KeyError):
            unpacker.unpack_attributes({name: packed}, agent, "agent")


class Checkpoints:
    """All that changes in training. A checkpoint falls between episodes, so it needs no simulator or random state."""

    def __init__(self, args: Any, script: Script, agent: nn.Module, buffer: Any, env: gym.Env) -> None:
        self.args = args
        self.settings = dict(vars(args))
        self.script = script
        self.agent = agent
        self.buffer = buffer
        added = takewhile(lambda layer: not isinstance(layer, gym.wrappers.OrderEnforcing), wrappers(env))
        self.owners = {"agent": agent, "buffer": buffer} | {type(layer).__name__: layer for layer in added}
        self.prebuilt: set[str] | None = None
        self.named: set[str] = set()

    def elsewhere(self) -> dict[str, Any]:
        """The buffer's rows are saved apart, so that only those in use are."""
        return self.owners | ({"rows": self.buffer.rows} if hasattr(self.buffer, "rows") else {})

    def pack(self) -> dict[str, Any]:
        """The state, and the optimisers in it. Say, once, what a resumed run wouldn't get back."""
        packer = Packer(self.script, self.settings, self.elsewhere())
        state = {name: packer.pack_attributes(owner, name) for name, owner in self.owners.items()}
        if self.prebuilt is None:
            self.prebuilt = packer.prebuilt
        problems = [f"Checkpoints can't hold {path}, so a resumed run makes it anew." for path in packer.unsaved]
        for path in sorted(packer.prebuilt - self.prebuilt)[:1]:
            problems.append(f"{path} was made during training. To resume, make one in __init__ too.")
        for path, optimizer in packer.optimizers.items():
            if "initial_lr" in optimizer.param_groups[0] and optimizer not in packer.scheduled():
                problems.append(f"The scheduler of {path} isn't kept on the agent, so a resumed run restarts it.")
        for problem in problems:
            if problem not in self.named:
                print(f"Warning: {problem}")
                self.named.add(problem)
        optimizers = [optimizer.state_dict()["state"] for optimizer in packer.optimizers.values()]
        return {"state": state, "optimizers": optimizers}

    def save(self, step: int, seconds: float) -> None:
        if not all(parameter.isfinite().all() for parameter in self.agent.parameters()):
            raise Refusal("NaN or infinity in the weights.")
        run_dir = self.args.run_dir
        checkpoint = self.pack() | {"agent": self.agent.state_dict(), "steps": step, "seconds": seconds}
        checkpoint["tables"] = {name: folder.read_table(run_dir, name) for name in folder.HEADERS}
        if hasattr(self.buffer, "rows"):
            in_use = self.buffer.rows[: self.buffer.steps].cpu()
            checkpoint["rows"] = torch.from_numpy(in_use.numpy())  # a slice would be saved with all the other rows
        save_tensors(run_dir / "checkpoint.pt", checkpoint)
        save_tensors(run_dir / "model.pt", checkpoint["agent"])

    def load(self, checkpoint: dict[str, Any]) -> None:
        if "state" in checkpoint:
            unpacker = Unpacker(self.script, "cuda" if self.args.cuda else "cpu", self.elsewhere())
            for name, owner in self.owners.items():
                unpacker.unpack_attributes(checkpoint["state"].get(name, {}), owner, name)
        else:
            self.migrate(checkpoint)
        try:
            self.agent.load_state_dict(checkpoint["agent"])
        except RuntimeError as error:
            raise Refusal("The checkpoint's networks aren't this script's. Choose another --run-dir.") from error
        if "rows" in checkpoint:
            self.buffer.rows[: len(checkpoint["rows"])] = checkpoint["rows"]

    def migrate(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of release 0.1 has no `state`, and its other keys say what that would hold."""
        packer = Packer(self.script, self.settings, self.elsewhere())
        packer.pack_attributes(self.agent, "agent")
        for optimizer, moments in zip(packer.optimizers.values(), checkpoint["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(moments)})
        self.buffer.steps = checkpoint["steps"]
        self.buffer.size.fill_(len(checkpoint["rows"]))
        if hasattr(self.agent, "updates"):
            self.agent.updates = max(0, checkpoint["steps"] - self.args.learning_starts)  # type: ignore[assignment]
