"""`--speedups`: what each choice takes, that it gives the same numbers, and that it never freezes an edit unasked."""

import copy
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import SCRIPTS, TINY, assert_same_run, command, execute, flags, load, scalars, stopped_at, train, variant
from sd3_extras.speed import arithmetic

PENDULUM = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 20}}
PAPER_SIZES = PENDULUM | {"hidden_sizes": (400, 300), "batch_size": 100, "total_timesteps": 30}


def line(output):
    (found,) = [line for line in output.splitlines() if line.startswith("Speed-ups: ")]
    return found.split(".")[0]


def test_replays_give_the_same_bits_and_the_rest_the_same_numbers(name, capsys):
    for choice in ("on", "auto", "off"):
        train(name, choice, speedups=choice, **PAPER_SIZES)
    assert "Warning" not in capsys.readouterr().out
    assert_same_run("on", "auto")
    plain = load("off/model.pt")
    for key, weights in load("on/model.pt").items():  # Adam magnifies the rounding of a rare gradient near 0
        assert ((weights - plain[key]).abs() > 1e-4).float().mean() < 0.01, key


def test_a_replay_runs_no_python(name):
    script = variant(name, "mine.py")
    sample = script.ReplayBuffer.sample
    calls = []
    script.ReplayBuffer.sample = lambda *arguments: calls.append(1) or sample(*arguments)
    train(script, speedups="on", total_timesteps=100, **PENDULUM)
    assert len(calls) == {"sd3": 6, "td3": 6, "td3k": 6}.get(name, 3)  # plain, recorded, and as the proof


@pytest.mark.parametrize("name", ["sd3", "td3", "sac"])
def test_a_replayed_run_resumes_exactly(name):
    settings = PAPER_SIZES | {"speedups": "on", "checkpoint_minutes": 0, "learning_starts": 31, "total_timesteps": 50}
    with stopped_at(SCRIPTS[name], 45):
        train(name, **settings)
    assert_same_run(train(name, **settings), train(name, "whole", **settings))


def test_auto_replays_only_our_scripts_as_programs(capsys):
    settings = flags(**TINY, env_id="MoveCar-v0", total_timesteps=1)
    source = SCRIPTS["ddpg"].SCRIPT.read_text()
    Path("commented.py").write_text(f"# mine\n{source}".replace("\n", "\r\n"))
    Path("edited.py").write_text(f"{source}\nBETA = 1\n")
    for start, replayed in [
        (["commented.py"], True),
        (["edited.py"], False),
        (["-m", "pdb", "-c", "continue", "commented.py"], False),
    ]:
        output, _ = execute([sys.executable, *start, *settings])
        assert line(output).endswith("replay") == replayed, output
    train("ddpg", env_id="MoveCar-v0", total_timesteps=1)
    output = capsys.readouterr().out
    assert "replay" not in line(output) and "`--speedups on`" in output


def counter(agent):
    agent.count = getattr(agent, "count", 0) + 1
    agent.args.tau = 1 / agent.count


def numpy_noise(agent):
    agent.actor.net[0].bias.data += float(np.random.randn())


def python_noise(agent):
    agent.actor.net[0].bias.data += random.random()


def branch_on_data(agent):
    if torch.rand(()) < 0.5:
        agent.actor.net[0].bias.data += 1


def through_numpy(agent):
    agent.actor.net[0].bias.data += torch.from_numpy(np.sin(torch.rand(1).numpy()))


def new_tensor(agent):
    agent.trace = getattr(agent, "trace", 0) + torch.rand(())
    agent.actor.net[0].bias.data += agent.trace


@pytest.mark.parametrize("edit", [counter, numpy_noise, python_noise, branch_on_data, through_numpy, new_tensor])
def test_a_recording_that_would_freeze_an_edit_steps_aside(edit, capsys):
    class Agent(SCRIPTS["ddpg"].Agent):
        def update(self, buffer):
            edit(self)
            return super().update(buffer)

    script = variant("ddpg", "mine.py", Agent=Agent)
    train(script, "on", speedups="on", **PENDULUM)
    assert capsys.readouterr().out.count("goes on without replaying") == 1
    assert_same_run("on", train(script, "off", speedups="off", **PENDULUM))


@pytest.mark.parametrize("phase", [0, 1])
def test_a_delay_by_the_buffers_count_steps_aside_and_spares_what_the_recorded_step_made(phase, capsys):
    """In one phase the extra optimiser makes its moments during the recording, and in the other it isn't recorded."""

    class Agent(SCRIPTS["ddpg"].Agent):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.offset = torch.nn.Parameter(torch.ones(3))
            self.offset_optimizer = torch.optim.Adam([self.offset], 0.01, fused=True)

        def update(self, buffer):
            if buffer.steps % 2 == phase:
                SCRIPTS["ddpg"].descend(self.offset_optimizer, self.offset.square().sum())
            return super().update(buffer)

    script = variant("ddpg", "mine.py", Agent=Agent)
    train(script, "on", speedups="on", **PENDULUM)
    assert "goes on without replaying" in capsys.readouterr().out
    assert_same_run("on", train(script, "off", speedups="off", **PENDULUM))


@pytest.mark.parametrize("what", ["tau", "lr"])
def test_a_schedule_in_the_loop_ends_replaying(what, capsys):
    agents = []

    class Agent(SCRIPTS["ddpg"].Agent):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            agents.append(self)

    class ReplayBuffer(SCRIPTS["ddpg"].ReplayBuffer):
        def add(self, *transition):
            super().add(*transition)
            if self.steps == 40:
                settings = {"tau": vars(agents[-1].args), "lr": agents[-1].actor_optimizer.param_groups[0]}
                settings[what][what] = 0.1

    script = variant("ddpg", "mine.py", Agent=Agent, ReplayBuffer=ReplayBuffer)
    train(script, "on", speedups="on", **PENDULUM)
    assert "has changed, so the run goes on without replaying" in capsys.readouterr().out
    assert_same_run("on", train(script, "off", speedups="off", **PENDULUM))


@pytest.mark.parametrize("speedups", ["auto", "on"])
def test_a_copy_of_the_agent_acts_by_its_own_weights_and_actions_may_be_kept(speedups):
    script = variant("sd3", "mine.py")
    evaluate = script.evaluate

    def checked(agent, *arguments):
        states = torch.randn(6, 3)
        kept = [agent.act(state) for state in states]
        assert_close(torch.stack(kept), agent.act(states))
        twin = copy.deepcopy(agent)
        for parameter in twin.parameters():
            parameter.data.zero_()
        assert not twin.act(states[0]).any() and not twin.target_value(states, twin.actors[0]).any()
        return evaluate(agent, *arguments)

    script.evaluate = checked
    train(script, speedups=speedups, **PENDULUM)


@pytest.mark.parametrize("speedups", ["auto", "on"])
def test_a_gradient_penalty_works_at_the_papers_sizes(speedups, capsys):
    class Agent(SCRIPTS["ddpg"].Agent):
        def update(self, buffer):
            batch = buffer.sample(self.args.batch_size)
            actions = batch.actions.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(batch.states, actions).sum(), actions, create_graph=True)
            penalty = (slope.abs() - 1).square().mean()
            SCRIPTS["ddpg"].descend(self.critic_optimizer, penalty)
            return {"penalty": penalty}

    script = variant("ddpg", "mine.py", Agent=Agent)
    settings = PAPER_SIZES | {"total_timesteps": 100, "learning_starts": 92}
    fast = scalars(train(script, "fast", speedups=speedups, **settings))
    plain = scalars(train(script, "plain", speedups="off", **settings))
    assert fast["losses/penalty"][0] == pytest.approx(plain["losses/penalty"][0], rel=1e-3)
    assert "Warning" not in capsys.readouterr().out


def test_global_settings_never_reach_the_environment_or_the_caller():
    script = variant("ddpg", "mine.py")
    step = script.Monitor.step
    seen = set()

    def watched(*arguments):
        seen.add((torch.get_float32_matmul_precision(), np.float32(1e-38) / 10 > 0))
        return step(*arguments)

    script.Monitor.step = watched
    train(script, speedups="on", **PAPER_SIZES)
    assert seen == {("highest", True)} and torch.get_float32_matmul_precision() == "highest"


def test_onednn_steps_aside_where_it_rounds_to_bfloat16(monkeypatch):
    assert arithmetic.is_exact(100, 400, 300) or torch.cpu.get_capabilities().get("amx_tile")
    monkeypatch.setattr(torch, "mm", lambda left, right: left.bfloat16().float() @ right.bfloat16().float())
    assert not arithmetic.onednn_is_safe(torch.nn.Linear(400, 300), 100)


def test_lazy_layers_train_to_the_same_bits_with_replays():
    def mlp(*sizes):
        return torch.nn.Sequential(torch.nn.LazyLinear(sizes[1]), torch.nn.ReLU(), torch.nn.Linear(*sizes[-2:]))

    class Agent(SCRIPTS["ddpg"].Agent):
        def __init__(self, args, state_size, action_size):
            super().__init__(args, state_size, action_size)
            self.extra = mlp(state_size, *args.hidden_sizes, 1)

        def update(self, buffer):
            return super().update(buffer) | {"extra": self.extra(buffer.sample(4).states).mean()}

    script = variant("ddpg", "mine.py", Agent=Agent)
    assert_same_run(train(script, "on", speedups="on", **PENDULUM), train(script, "auto", **PENDULUM))


def test_ctrl_c_on_a_replayed_program_is_one_line_and_python_resumes_it_to_the_same_bits():
    Path("interrupting.py").write_text(INTERRUPTING)
    settings = TINY | {"env_id": "interrupting:Car-v0", "total_timesteps": 250, "checkpoint_minutes": 0}
    output, status = execute(command("sd3", *flags(**settings, run_dir="run")), STOP="1")
    assert status == 130 and output.endswith("Stopped at step 149. Resume with --run-dir run\n"), output
    assert line(output).endswith("the sweep, replay")
    assert_same_run(train("sd3", **settings), train("sd3", "whole", **settings))


INTERRUPTING = """
import os, signal
import gymnasium, movecar_env

class Car(movecar_env.MoveCar):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 150 and os.getenv("STOP"):
            os.kill(os.getpid(), signal.SIGINT)
        return super().step(action)

gymnasium.register("Car-v0", Car, max_episode_steps=100)
"""
