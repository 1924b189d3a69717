"""The edits that papers make: each resumes exactly, loads as the policy that it was, and logs what is true."""

import copy
import dataclasses
import itertools
import json
import random
import warnings
from collections import deque
from enum import Enum
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from helpers import SCRIPTS, assert_same_run, benchmark, contents, load, make_agent, scalars, stopped_at, train, variant
from sd3_benchmark import BenchmarkError, load_policy
from sd3_benchmark.scripts import import_script

SHORT = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 11}, "total_timesteps": 45, "learning_starts": 14}
TD3 = SCRIPTS["td3"]


def copy_of(name, **definitions):
    """A copy with a line of its own, so that it doesn't count as released, and with these definitions."""
    Path("mine.py").write_bytes(SCRIPTS[name].SOURCE + b"EDITED = True\n")
    script = import_script(Path("mine.py").absolute())
    vars(script).update(definitions)
    return script


def returns(run_dir, step):
    rows = np.loadtxt(Path(run_dir, "eval.csv"), delimiter=",", skiprows=1)
    return rows[rows[:, 0] == step, 2].tolist()


def return_of(policy, seed=100):
    env = gym.make("Pendulum-v1", max_episode_steps=11)
    observation, _ = env.reset(seed=seed)
    total = 0.0
    for _ in range(11):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    return total


def assert_resumes_exactly(script, capsys, **settings):
    settings = SHORT | {"checkpoint_minutes": 0} | settings
    with stopped_at(script, 36):
        train(script, **settings)
    train(script, **settings)
    train(script, "whole", **settings | {"checkpoint_minutes": 5})
    output = capsys.readouterr().out
    assert "Training from step 33" in output
    assert "Warning" not in output
    assert_same_run("run", "whole")


class Edited(TD3.Agent):
    """TD3 with two places for an edit."""

    def __init__(self, args, state_size, action_size):
        super().__init__(args, state_size, action_size)
        self.begin()

    def update(self, buffer):
        logs = super().update(buffer)
        self.after_update(buffer)
        return logs

    def begin(self):
        pass

    def after_update(self, buffer):
        pass

    def reset_actor(self, hidden_sizes=(16, 16), optimizer=torch.optim.Adam):
        self.actor = TD3.Actor(3, 1, hidden_sizes)
        self.target_actor = copy.deepcopy(self.actor)
        self.actor_optimizer = optimizer(self.actor.parameters(), 1e-2)


class Schedules(Edited):
    def begin(self):
        phases = [lr_scheduler.LinearLR(self.actor_optimizer), lr_scheduler.CosineAnnealingLR(self.actor_optimizer, 30)]
        self.schedulers = [
            lr_scheduler.SequentialLR(self.actor_optimizer, phases, [5]),
            lr_scheduler.OneCycleLR(self.critic_optimizer, 1e-2, total_steps=40),
        ]

    def after_update(self, buffer):
        for scheduler in self.schedulers:
            scheduler.step()


class SchedulesByFunctionAndLoss(Edited):
    def begin(self):
        self.decay = lr_scheduler.LambdaLR(self.critic_optimizer, lambda update: 0.9**update)
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.actor_optimizer, patience=6)

    def after_update(self, buffer):
        self.decay.step()
        self.plateau.step(1.0)


class LateScheduler(Edited):
    def after_update(self, buffer):
        if not hasattr(self, "scheduler"):
            self.scheduler = lr_scheduler.StepLR(self.critic_optimizer, 7, 0.5)
        self.scheduler.step()


class MutatedArgs(Edited):
    def after_update(self, buffer):
        self.args.exploration_noise *= 1.1
        self.args.batch_size += 1


class CorrelatedNoise(Edited):
    def begin(self):
        self.rng = np.random.default_rng(self.args.seed)
        self.noise = np.zeros(1, np.float32)

    def act(self, states, explore=False):
        if explore:
            self.noise = 0.85 * self.noise + np.float32(self.rng.normal() + np.random.randn() + random.random()) / 10
        return (super().act(states) + explore * torch.from_numpy(self.noise)).clamp(-1, 1)


class Resets(Edited):
    def after_update(self, buffer):
        if self.updates % 12 == 0:
            self.reset_actor()


class GrowsAndChangesOptimiser(Edited):
    def after_update(self, buffer):
        if self.updates == 10:
            self.reset_actor((24, 8, 8), torch.optim.RMSprop)


class OptimisersByNetwork(Edited):
    def begin(self):
        self.optimizers = {self.actor: self.actor_optimizer, self.critics: self.critic_optimizer}

    def after_update(self, buffer):
        if self.updates == 10:
            del self.optimizers[self.actor]
            self.reset_actor()
            self.optimizers[self.actor] = self.actor_optimizer
        self.actor_optimizer = self.optimizers[self.actor]
        self.critic_optimizer = self.optimizers[self.critics]


class PastActors(Edited):
    def begin(self):
        self.past = nn.ModuleList()
        self.average = torch.optim.swa_utils.AveragedModel(self.actor)

    def after_update(self, buffer):
        self.average.update_parameters(self.actor)
        if self.updates % 8 == 0:
            self.past.append(copy.deepcopy(self.actor))

    @torch.no_grad()
    def act(self, states, explore=False):
        return torch.stack([super().act(states, explore), *(net(states) for net in [self.average, *self.past])]).mean(0)


class GradientsAddUp(Edited):
    def begin(self):
        self.gain = torch.ones((), requires_grad=True)
        self.gain_optimizer = torch.optim.SGD([self.gain], 0.01, momentum=0.9)

    def after_update(self, buffer):
        (self.gain * buffer.sample(4).states.mean()).backward()
        if self.updates % 5 == 0:
            self.gain_optimizer.step()
            self.gain_optimizer.zero_grad()

    @torch.no_grad()
    def act(self, states, explore=False):
        return (self.gain * super().act(states, explore)).clamp(-1, 1)


class NumpyNormaliser(Edited):
    def begin(self):
        self.statistics = gym.wrappers.utils.RunningMeanStd(shape=(3,))

    def after_update(self, buffer):
        self.buffer = buffer
        self.statistics.update(buffer.sample(4).states.numpy())

    def act(self, states, explore=False):
        return super().act(states - torch.tensor(self.statistics.mean).float(), explore)


@pytest.mark.filterwarnings("ignore:Detected call of")  # TD3's first update leaves the actor alone
@pytest.mark.parametrize("agent", Edited.__subclasses__())
def test_an_edited_agent_resumes_exactly_and_loads_as_it_was(agent, capsys):
    assert_resumes_exactly(copy_of("td3", Agent=agent), capsys, eval_frequency=30, snapshot_frequency=30)
    Path("run/checkpoint.pt").unlink()
    policy = load_policy("run", "mine.py")
    assert [return_of(policy)] == pytest.approx(returns("run", 45))
    policy.load(30)
    assert [return_of(policy)] == pytest.approx(returns("run", 30))
    assert Path("run/model.pt").stat().st_size < 200_000  # a buffer's million rows would take 36 MB


def test_critics_that_replace_others_get_the_same_speed_ups_with_and_without_a_resume(capsys):
    sd3 = SCRIPTS["sd3"]

    class Renewed(sd3.Agent):
        def update(self, buffer):
            if buffer.steps == 25:
                self.critics[0] = sd3.Critic(3, 1, self.args.hidden_sizes)
                self.target_critics[0] = copy.deepcopy(self.critics[0])
                self.critic_optimizers[0] = torch.optim.Adam(self.critics[0].parameters())
            return super().update(buffer)

    assert_resumes_exactly(copy_of("sd3", Agent=Renewed), capsys, hidden_sizes=(400, 300), batch_size=100)


def test_a_scheduler_ends_at_its_last_rate_after_a_resume(capsys):
    rates = []

    class Decay(Edited):
        def begin(self):
            self.scheduler = lr_scheduler.ExponentialLR(self.critic_optimizer, 0.9)

        def after_update(self, buffer):
            self.scheduler.step()
            rates.append(self.critic_optimizer.param_groups[0]["lr"])

    script = copy_of("td3", Agent=Decay)
    train(script, **SHORT | {"total_timesteps": 33})
    train(script, **SHORT)
    assert rates == pytest.approx([1e-3 * 0.9**update for update in range(1, 32)])


def test_what_a_resume_would_lose_is_named_before_the_first_step(capsys):
    class Forgetful(Edited):
        def begin(self):
            self.counter = itertools.count()
            lr_scheduler.StepLR(self.actor_optimizer, 1)

    train(copy_of("td3", Agent=Forgetful), **SHORT | {"checkpoint_minutes": 0})
    before, after = capsys.readouterr().out.split("Training from step 0")
    assert "can't hold agent.counter" in before
    assert "the scheduler of agent.actor_optimizer isn't kept" in before
    assert "Warning" not in after


def test_a_secret_setting_stays_out_of_the_weights():
    train("td3", env_id="toy_envs:Meddling-v0", env_kwargs={"options": {"token": "hunter2", "keys": ["hunter3"]}})
    assert b"hunter" not in Path("run/model.pt").read_bytes()


class SumTree:
    def __init__(self, capacity):
        self.nodes = [0.0] * (2 * capacity)
        self.items = np.zeros(capacity, dtype=object)

    def put(self, index, priority, item):
        self.items[index] = item
        node = index + len(self.items)
        change = priority - self.nodes[node]
        while node:
            self.nodes[node] += change
            node //= 2

    def draw(self):
        amount = random.random() * self.nodes[1]
        node = 1
        while node < len(self.items):
            node *= 2
            if amount >= self.nodes[node]:
                amount -= self.nodes[node]
                node += 1
        return self.items[node - len(self.items)]


def as_batch(transitions):
    return TD3.Batch(*(torch.tensor(np.array(column)).float() for column in zip(*transitions, strict=True)))


class TreeBuffer(TD3.ReplayBuffer):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.tree = SumTree(32)

    def add(self, *transition):
        self.tree.put(self.steps % 32, 1 + abs(transition[3]), transition)
        super().add(*transition)

    def sample(self, batch_size):
        return as_batch(self.tree.draw() for _ in range(batch_size))


class DequeBuffer(TD3.ReplayBuffer):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.recent = deque(maxlen=20)

    def add(self, *transition):
        self.recent.append(TD3.Batch(*transition))
        super().add(*transition)

    def sample(self, batch_size):
        return as_batch(random.choices(self.recent, k=batch_size))


class GrowingBuffer(TD3.ReplayBuffer):
    def __init__(self, capacity, *sizes):
        super().__init__(10, *sizes)

    def add(self, *transition):
        if self.steps == len(self.rows):
            self.rows = torch.cat([self.rows, torch.zeros_like(self.rows)])
        super().add(*transition)


@pytest.mark.parametrize("buffer", [TreeBuffer, DequeBuffer, GrowingBuffer])
def test_an_edited_buffer_resumes_exactly(buffer, capsys):
    assert_resumes_exactly(copy_of("td3", ReplayBuffer=buffer), capsys)


class Curriculum(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self._steps = 0

    def reward(self, reward):
        self._steps += 1
        return reward * self._steps


def wrapped(*wrappers):
    def make_env(args):
        env = TD3.make_env(args)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return copy_of("td3", make_env=make_env)


def test_wrappers_that_change_the_rewards_resume_exactly_and_the_logs_keep_the_environments_own(capsys):
    assert_resumes_exactly(wrapped(Curriculum, gym.wrappers.NormalizeReward, Curriculum), capsys)
    train("td3", "plain", **SHORT)
    assert returns("run", 0) == returns("plain", 0)
    assert scalars("run")["charts/episodic_return"][0] == scalars("plain")["charts/episodic_return"][0]
    assert [return_of(load_policy("run", "mine.py"))] == pytest.approx(returns("run", 45))


def test_a_normaliser_of_observations_in_make_env_is_refused():
    script = wrapped(gym.wrappers.NormalizeObservation)
    with pytest.raises(script.RunError, match="docs/recipes.md"):
        train(script, **SHORT)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "wrapper",
    [
        gym.wrappers.TimeAwareObservation,
        lambda env: gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2)),
    ],
)
def test_a_wrapper_with_a_memory_plays_but_takes_no_single_observation(wrapper, capsys):
    script = wrapped(wrapper, lambda env: gym.wrappers.DtypeObservation(env, np.float32))
    assert_resumes_exactly(script, capsys)
    benchmark("evaluate", "run", "--script", "mine.py")
    assert f"mean return {returns('run', 45)[0]:.2f}" in capsys.readouterr().out
    with pytest.raises(BenchmarkError, match=r"policy.make_env\(\)"):
        return_of(load_policy("run", "mine.py"))


class FlatBatchNorm(nn.BatchNorm1d):
    """For any number of leading dimensions. A single input takes the running statistics."""

    def forward(self, inputs):
        if inputs.dim() == 1:
            return nn.functional.batch_norm(inputs[None], self.running_mean, self.running_var, self.weight, self.bias)[
                0
            ]
        return super().forward(inputs.flatten(end_dim=-2)).view_as(inputs)


LAYERS = {
    "batch norm": lambda inputs: [nn.Linear(inputs, 16), FlatBatchNorm(16)],
    "dropout": lambda inputs: [nn.Linear(inputs, 16), nn.Dropout(0.5)],
    "spectral norm": lambda inputs: [nn.utils.parametrizations.spectral_norm(nn.Linear(inputs, 16))],
    "older spectral norm": lambda inputs: [nn.utils.spectral_norm(nn.Linear(inputs, 16))],
    "weight norm": lambda inputs: [nn.utils.parametrizations.weight_norm(nn.Linear(inputs, 16))],
}


def with_layers(name, kind):
    return copy_of(name, mlp=lambda *sizes: nn.Sequential(*LAYERS[kind](sizes[0]), nn.ReLU(), nn.Linear(16, sizes[-1])))


@pytest.mark.parametrize("kind", LAYERS)
def test_other_layers_resume_exactly_and_act_without_chance(kind, capsys):
    assert_resumes_exactly(with_layers("sd3", kind), capsys, num_noise_samples=4)
    policy = load_policy("run", "mine.py")
    assert return_of(policy) == return_of(policy) == pytest.approx(returns("run", 45)[0])


def test_the_targets_follow_running_statistics():
    weights = load(train(with_layers("ddpg", "batch norm"), **SHORT) / "model.pt")
    assert weights["critic.net.1.running_mean"].abs().min() > 0
    assert weights["target_critic.net.1.running_mean"].equal(weights["critic.net.1.running_mean"])


def test_a_gradient_penalty_works_at_the_default_sizes():
    slopes = []

    class Penalised(SCRIPTS["sd3"].Agent):
        def update(self, buffer):
            batch = buffer.sample(self.args.batch_size)
            actions = batch.actions.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.critics[0](batch.states, actions).sum(), actions, create_graph=True)
            TD3.descend(self.critic_optimizers[0], slope.square().mean())
            slopes.append(slope.square().mean().item())
            return {}

    settings = {"hidden_sizes": (400, 300), "batch_size": 100, "learning_rate": 1e-4}
    train(copy_of("sd3", Agent=Penalised), **SHORT | settings | {"total_timesteps": 30})
    assert slopes[-1] < slopes[0] / 2


def test_td3s_delay_counts_updates():
    agent = make_agent("td3", hidden_sizes=(4,))
    buffer = TD3.ReplayBuffer(1, 5, 3, "cpu")
    buffer.add(np.zeros(15))
    assert ["actor_loss" in agent.update(buffer) for _ in range(4)] == [False, True, False, True]


@pytest.mark.parametrize("agent", [MutatedArgs, CorrelatedNoise, Resets])
@pytest.mark.parametrize("copier", [copy_of, lambda name, **names: variant(name, "mine.py", **names)])
def test_default_flags_freeze_no_edit(agent, copier):
    script = copier("td3", Agent=agent)
    default, plain = (train(script, speedups, speedups=speedups, **SHORT) for speedups in ("auto", "off"))
    torch.testing.assert_close(load(default / "model.pt"), load(plain / "model.pt"), rtol=0, atol=1e-4)


def test_other_code_leaves_a_finished_run_as_it_is():
    train(variant("td3", "mine.py"), **SHORT)
    before = contents("run")
    script = copy_of("td3")
    for steps in (45, 60):
        with pytest.raises(script.RunError, match="Other code trained run"):
            train(script, **SHORT | {"total_timesteps": steps})
    assert contents("run") == before


def test_other_networks_dont_take_a_checkpoint():
    script = copy_of("td3")
    with stopped_at(script, 36):
        train(script, **SHORT, checkpoint_minutes=0)
    before = Path("run/checkpoint.pt").read_bytes()
    with pytest.raises(script.RunError, match="don't fit this script"):
        train(with_layers("td3", "dropout"), **SHORT)
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_an_attempt_that_died_before_a_checkpoint_leaves_nothing_in_the_run():
    crashing = variant("td3", "mine.py")
    with stopped_at(crashing, 36):
        train(crashing, **SHORT, snapshot_frequency=7)
    Path("run/plot.py").write_text("print('mine')")
    train(copy_of("td3"), **SHORT)
    assert sorted(path.name for path in Path("run").rglob("*.p[yt]")) == [
        "checkpoint.pt",
        "mine.py",
        "model.pt",
        "plot.py",
    ]
    assert Path("run/mine.py").read_bytes() == Path("mine.py").read_bytes()


def test_the_folder_stores_the_code_that_ran():
    script = copy_of("td3")
    ran = Path("mine.py").read_bytes()
    Path("mine.py").write_text("edited a second after launch")
    assert (train(script, **SHORT) / "mine.py").read_bytes() == ran


def test_postponed_annotations_are_checked_and_numpys_numbers_are_saved_as_numbers():
    docstring_end = TD3.SOURCE.index(b"\nimport ")
    Path("mine.py").write_bytes(b"from __future__ import annotations\n" + TD3.SOURCE[docstring_end:])
    script = import_script(Path("mine.py").absolute())
    with pytest.raises(script.RunError, match="--gamma can't be 1.5"):
        train(script, gamma=1.5)

    numbers = {"hidden_sizes": np.array([8, 4]), "batch_size": np.int64(5), "tau": np.float32(0.5), "seed": np.int32(1)}
    train(script, **SHORT | numbers | {"env_kwargs": {"max_episode_steps": 11, "g": np.int64(9)}})
    config = json.loads(Path("run/config.json").read_text())
    assert [config[key] for key in numbers] == [[8, 4], 5, 0.5, 1]
    assert config["env_kwargs"]["g"] == 9


class Shape(Enum):
    LINEAR = "linear"
    COSINE = "cosine"


@dataclasses.dataclass
class Schedule:
    shape: Shape = Shape.LINEAR
    ends: tuple[float, float] = (0.0, 1.0)


def test_a_policy_gets_new_flags_back_in_their_own_types():
    @dataclasses.dataclass
    class Args(TD3.Args):
        schedule: Schedule = dataclasses.field(default_factory=Schedule)
        activation: type[nn.Module] = nn.ELU
        data: Path | None = None

    script = copy_of("td3", Args=Args)
    train(script, **SHORT, schedule=Schedule(Shape.COSINE), data=Path("demos"))
    with warnings.catch_warnings(action="error"):
        args = load_policy("run", "mine.py").agent.args
    assert [args.schedule, args.activation, args.data] == [Schedule(Shape.COSINE), nn.ELU, Path("demos")]
