"""What the tests share: the scripts as modules and as processes, and agents on fixed batches and noise."""

import importlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sd3_benchmark import cli
from sd3_benchmark.scripts import ALGORITHMS, import_script
from sd3_benchmark.timing.plain import PlainAgent

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SCRIPTS = {name: importlib.import_module(f"{name}_continuous") for name in ALGORITHMS}
TINY = {"hidden_sizes": (16, 16), "batch_size": 16, "learning_starts": 20, "eval_episodes": 1, "cuda": False}


def flags(**settings):
    result = []
    for name, value in settings.items():
        if isinstance(value, bool):
            result.append(f"--{'' if value else 'no-'}{name}".replace("_", "-"))
        else:
            result += [f"--{name}".replace("_", "-"), *map(str, value if isinstance(value, tuple) else [value])]
    return result


def train(name, run_dir="run", **settings):
    """A short run of a small agent, in this process."""
    script = SCRIPTS.get(name, name)
    return script.train(script.Args(run_dir=run_dir, **TINY | {"total_timesteps": 60} | settings))


def edited_script(name, path, replacements):
    """A user's copy of a script, imported."""
    source = (ROOT / f"{name}_continuous.py").read_text()
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    Path(path).write_text(source)
    return import_script(Path(path).absolute())


def variant(name, path, **definitions):
    """A private import of one of our scripts, in which some of its names are replaced: `Agent=MyAgent`."""
    script = import_script(Path(shutil.copy(SCRIPTS[name].SCRIPT, path)).absolute())
    vars(script).update(definitions)
    return script


@contextmanager
def stopped_at(script, step):
    """Interrupt the script's training when its buffer is about to take the transition of that step."""
    add = script.ReplayBuffer.add

    def interrupted(buffer, *transition, **more):
        if buffer.steps + 1 == step:
            raise KeyboardInterrupt
        return add(buffer, *transition, **more)

    with patch.object(script.ReplayBuffer, "add", interrupted), pytest.raises(KeyboardInterrupt):
        yield


def run_main(script, *arguments):
    """A script's command line, in this process."""
    with patch.object(sys, "argv", ["script", *map(str, arguments)]):
        script.main()


def benchmark(*arguments):
    cli.main([str(argument) for argument in arguments])


def command(name, *arguments):
    return [sys.executable, str(ROOT / f"{name}_continuous.py"), *map(str, arguments)]


def spawn(arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.getenv("PYTHONPATH", "")])} | environment
    return subprocess.Popen(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=-1, stderr=-2, text=True)


def execute(arguments, **environment):
    process = spawn(arguments, **environment)
    return process.communicate(timeout=300)[0], process.returncode


def load(path):
    return torch.load(path, weights_only=True)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def scalars(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_same_run(first, second):
    first, second = Path(first), Path(second)
    assert (first / "eval.csv").read_text() == (second / "eval.csv").read_text()
    torch.testing.assert_close(load(first / "model.pt"), load(second / "model.pt"), rtol=0, atol=0)
    a, b = load(first / "checkpoint.pt"), load(second / "checkpoint.pt")
    torch.testing.assert_close([a["optimizers"], a["rows"]], [b["optimizers"], b["rows"]], rtol=0, atol=0)


def make_agent(name, state_size=5, action_size=3, seed=0, **settings):
    script = SCRIPTS.get(name, name)
    args = script.resolve(script.Args(**{"cuda": False, "learning_starts": 0} | settings))
    torch.manual_seed(seed)
    return script.Agent(args, state_size, action_size)


def networks(agent, role):
    """A script's or a plain agent's networks of one role (actor, critic, target_actor, target_critic), as a list."""
    return [getattr(agent, role)] if hasattr(agent, role) else list(getattr(agent, f"{role}s", []))


ROLES = ("actor", "critic", "target_actor", "target_critic")


def weights(agent):
    return {role: [p.detach() for net in networks(agent, role) for p in net.parameters()] for role in ROLES}


def plain_twin(name, agent, state_size=5, action_size=3):
    twin = PlainAgent(name, agent.args, state_size, action_size)
    for role, values in weights(agent).items():
        for target, source in zip(weights(twin)[role], values, strict=True):
            target.copy_(source)
    return twin


class Batches:
    """Stands in for a replay buffer, and serves the same sequence of batches every time."""

    def __init__(self, state_size=5, action_size=3):
        self.state_size = state_size
        self.action_size = action_size
        self.generator = torch.Generator().manual_seed(1)

    def uniform(self, *shape):
        return 2 * torch.rand(shape, generator=self.generator) - 1

    def sample(self, n):
        states = 2 * self.uniform(n, self.state_size)
        actions = self.uniform(n, self.action_size)
        next_states = 2 * self.uniform(n, self.state_size)
        return SCRIPTS["sd3"].Batch(states, actions, next_states, self.uniform(n), (self.uniform(n) > 0.6).float())


@contextmanager
def fixed_noise():
    """Make normal and uniform noise two fixed streams, whatever else is drawn between."""
    randn, rand = torch.randn, torch.rand
    normal, uniform = torch.Generator().manual_seed(2), torch.Generator().manual_seed(3)
    with patch.multiple(
        torch,
        randn=lambda *shape, generator=normal, **_: randn(*shape, generator=generator),
        randn_like=lambda x: randn(x.shape, generator=normal),
        rand=lambda *shape, generator=uniform, **_: rand(*shape, generator=generator),
        rand_like=lambda x: rand(x.shape, generator=uniform),
    ):
        yield


def run_updates(agent, count=4, sizes=(5, 3)):
    """The losses of each update on fixed batches and noise, and every target y that a critic was fitted to."""
    batches, losses, mse_loss = Batches(*sizes), [], torch.nn.functional.mse_loss
    with fixed_noise(), patch("torch.nn.functional.mse_loss", wraps=mse_loss) as spy:
        for _ in range(count):
            losses.append({name: value.item() for name, value in agent.update(batches).items()})
    return losses, [call.args[1] for call in spy.call_args_list]
