"""`sd3-benchmark bias`: the critic's estimate against the true discounted return, over training."""

import itertools
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy
from sd3_benchmark.console import note
from sd3_benchmark.results import stats
from sd3_benchmark.results.display import plots, tables
from sd3_benchmark.results.display.tables import Row
from sd3_benchmark.results.groups import group_results
from sd3_benchmark.results.labels import Name
from sd3_benchmark.results.runs import Run
from sd3_benchmark.results.sources.result import Result
from sd3_benchmark.results.sources.search import search

QUANTITIES = ("estimate", "true_value", "bias")
NEGLIGIBLE = 1e-3  # a rollout ends when its discount falls below this


@dataclass
class Args:
    """For each snapshot, compare Q(s, π(s)) with the return that π really earns from s."""

    folders: Positional[tuple[Path, ...]]  # run folders with snapshots, or folders that hold them
    out: Path = Path("figures")  # the folder for bias.csv and the plots
    states: int = 32  # states per snapshot
    episodes: int = 4  # episodes with exploration noise, among whose states they are drawn
    script: tuple[Path, ...] = ()  # the scripts that trained the runs, unless they are ours
    pool: tuple[str, ...] = ()  # average over runs that differ in these settings, as in `compare`


class Member(NamedTuple):
    run: Run
    name: Name  # of its group


@dataclass
class Measurements:
    """One group's, at the steps that all its seeds have."""

    steps: np.ndarray
    values: dict[str, np.ndarray]  # by quantity, and then [seed, step]

    @property
    def n(self) -> int:
        return len(self.values["bias"])


def reach(env: gym.Env, seed: int, actions: np.ndarray) -> np.ndarray | None:
    """The state after these actions; None if an environment that isn't repeatable terminates on the way."""
    state, _ = env.reset(seed=seed)
    for action in actions:
        state, _, terminated, _, _ = env.step(action)
        if terminated:
            return None
    return state


def true_values(policy: Policy, envs: list[gym.Env], states: np.ndarray) -> np.ndarray:
    """Roll all environments on together, past any time limit. As in Q(s, π(s)), the first action has no noise."""
    agent = policy.agent
    states = states.copy()
    values = np.zeros(len(envs))
    discount = 1.0
    alive = np.ones(len(envs), bool)
    truncated = np.zeros(len(envs), bool)
    for t in itertools.count():
        if discount < NEGLIGIBLE or not alive.any():
            break
        batch = torch.from_numpy(states[alive])
        if t > 0 and hasattr(agent, "temperature"):  # SAC's value is that of its stochastic policy, with the entropy
            actions, log_pi = agent.actor.sample(batch)
            values[alive] -= discount * (agent.temperature() * log_pi).numpy()
        else:
            actions = agent.act(batch)
        for i, action in zip(np.flatnonzero(alive), actions.numpy(), strict=True):
            try:
                states[i], reward, terminated, cut, _ = envs[i].step(action)
            except Exception as error:
                if not truncated[i]:
                    raise
                advice = "Let it step on, and leave the time limit to max_episode_steps."
                raise BenchmarkError(f"{policy.run.env_id} fails past its time limit ({error!r}). {advice}") from error
            truncated[i] |= cut
            values[i] += discount * np.asarray(reward).item()
            alive[i] = not terminated
        discount *= policy.args.gamma
    return values


def measure(policy: Policy, step: int, args: Args) -> Row:
    policy.load(step)
    rng = np.random.default_rng([policy.run.seed, step])
    torch.manual_seed(rng.integers(2**31))
    seeds = rng.integers(2**31, size=args.episodes).tolist()
    episodes = {seed: np.array([visit.action for visit in policy.explore(seed)]) for seed in seeds}
    visits = [(seed, t) for seed, actions in episodes.items() for t in range(len(actions))]
    with ExitStack() as stack:
        envs = []
        states = []
        for seed, t in rng.choice(visits, args.states).tolist():
            env = stack.enter_context(policy.make_env(seed))  # a used one may keep state through a seeded reset
            state = reach(env, seed, episodes[seed][:t])
            if state is not None:
                envs.append(env)
                states.append(state)
        if not states:
            raise BenchmarkError(f"{policy.run.env_id} doesn't repeat an episode from its seed. Raise --states.")
        estimate = policy.agent.value(torch.from_numpy(np.array(states))).mean().item()
        true_value = float(true_values(policy, envs, np.array(states)).mean())
    return {"step": step, "estimate": estimate, "true_value": true_value, "bias": estimate - true_value}


def across_seeds(rows: list[Row]) -> dict[Name, Measurements]:
    groups: dict[Name, dict[str, dict[int, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        name = Name(row["env"], row["label"], row["algorithm"])
        groups[name][row["run"]][int(row["step"])] = row
    result = {}
    for name, runs in groups.items():
        steps = sorted(set.intersection(*map(set, runs.values())))
        values = {}
        for quantity in QUANTITIES:
            values[quantity] = np.array([[run[step][quantity] for step in steps] for run in runs.values()], float)
        result[name] = Measurements(np.array(steps), values)
    return result


def summary(rows: list[Row]) -> list[Row]:
    result = []
    for name, measured in across_seeds(rows).items():
        for i, step in enumerate(measured.steps.tolist()):
            row = {"env": name.env, "algorithm": name.label, "step": step, "n": measured.n}
            for quantity, values in measured.values.items():
                mean = stats.mean_interval(values[:, i])
                row |= {quantity: mean.value, f"{quantity}_ci_low": mean.low, f"{quantity}_ci_high": mean.high}
            result.append(row)
    return result


def draw(rows: list[Row], out: Path) -> None:
    groups = across_seeds(rows)
    styles = plots.styles({name.label: name.algorithm for name in groups})
    envs = sorted({name.env for name in groups})
    figure = plots.panels(2 * len(envs), columns=2)
    for env, left, right in zip(envs, figure.axes[::2], figure.axes[1::2], strict=True):
        for name, measured in groups.items():
            if name.env == env:
                style = styles[name.label]
                dotted: plots.Style = style | {"linestyle": ":"}
                label = f"{name.label}, n = {measured.n}"
                plots.band(left, measured.steps, measured.values["estimate"], **style)
                plots.band(left, measured.steps, measured.values["true_value"], **dotted)
                plots.band(right, measured.steps, measured.values["bias"], label=label, **style)
        left.set(title=plots.text(env), ylabel="Estimate (line) and true value (dots)")
        right.set(title=plots.text(env), ylabel="Bias: estimate − true value")
        right.axhline(0, color="black", linewidth=0.6)
        plots.legend(right)
    for ax in figure.axes:
        plots.steps_axis(ax)
    plots.save(figure, out, "bias")


def check(run: Run, args: Args) -> None:
    if not run.snapshots():
        raise BenchmarkError(f"{run.folder} has no snapshots. Train a new run with --snapshot-frequency.")
    if run.config["gamma"] == 1:
        raise BenchmarkError(f"{run.folder} has no discounted return. Train with a --gamma below 1.")
    if not run.finished:
        note(f"{run.folder} is unfinished, and isn't averaged with finished runs.")
    Policy(run, args.script, max(run.snapshots()))  # so that a missing script shows before any long work


def members_of(args: Args) -> list[Member]:
    """The runs to measure, group by group."""
    found = search(args.folders)
    for path in found.files + found.event_folders:
        note(f"Left out {path}: it isn't one of our run folders.")
    if not found.runs:
        raise BenchmarkError("No run is left to measure.")
    runs = {run.folder: run for run in found.runs}
    results = [Result.of_run(run, run.curve, unfinished=not run.finished) for run in found.runs]
    members = []
    for group in group_results(results, args.pool):
        seeds = [runs[result.path] for result in group.results]
        for run in seeds:
            check(run, args)
            members.append(Member(run, group.name))
        if not set.intersection(*(set(run.snapshots()) for run in seeds)):
            advice = "Train with one --snapshot-frequency."
            raise BenchmarkError(f"The seeds of {group.name.label} share no snapshot. {advice}")
    return members


def main(args: Args) -> None:
    if not args.folders or min(args.states, args.episodes) < 1:
        raise BenchmarkError("Name at least one folder, and keep --states and --episodes at 1 or more.")
    torch.set_num_threads(1)
    members = members_of(args)

    args.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tqdm(total=sum(len(member.run.snapshots()) for member in members), unit="snapshot", disable=None) as bar:
        for run, name in members:
            policy = Policy(run, args.script, max(run.snapshots()))
            for step in run.snapshots():
                rows.append(
                    {"run": str(run.folder)} | measure(policy, step, args) | {"seed": run.seed} | name._asdict()
                )
                bar.update()
            tables.write_csv(args.out / "bias.csv", rows)
            bar.write(f"{run.folder}: bias {rows[-1]['bias']:+.2f} at step {step}")
    tables.write_csv(args.out / "bias_summary.csv", summary(rows))
    draw(rows, args.out)
    print(f"Wrote bias.csv, bias_summary.csv and the plots to {args.out}.")
