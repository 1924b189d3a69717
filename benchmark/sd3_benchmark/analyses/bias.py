"""`sd3-benchmark bias`: the critic's estimate against the true discounted return, over training."""

import itertools
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy
from sd3_benchmark.results import plots, stats, tables
from sd3_benchmark.results.groups import group_runs, note
from sd3_benchmark.results.runs import find_runs
from sd3_benchmark.results.tables import Row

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
    agent, states = policy.agent, states.copy()
    values, alive, discount = np.zeros(len(envs)), np.ones(len(envs), bool), 1.0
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
        envs, states = [], []
        for seed, t in rng.choice(visits, args.states).tolist():
            env = stack.enter_context(policy.make_env(seed))  # a used one may keep state through a seeded reset
            if (state := reach(env, seed, episodes[seed][:t])) is not None:
                envs.append(env)
                states.append(state)
        if not states:
            raise BenchmarkError(f"{policy.run.env_id} doesn't repeat an episode from its seed. Raise --states.")
        estimate = policy.agent.value(torch.from_numpy(np.array(states))).mean().item()
        true_value = float(true_values(policy, envs, np.array(states)).mean())
    return {"step": step, "estimate": estimate, "true_value": true_value, "bias": estimate - true_value}


def across_seeds(rows: list[Row]) -> dict[tuple[str, str, str], tuple[np.ndarray, np.ndarray]]:
    """By environment, label and algorithm: the steps that all seeds have, and [seed, step, estimate/true/bias]."""
    runs: dict = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        values = [float(row[name]) for name in ("estimate", "true_value", "bias")]
        runs[row["env"], row["label"], row["algorithm"]][row["run"]][int(row["step"])] = values
    result = {}
    for names, seeds in runs.items():
        steps = sorted(set.intersection(*map(set, seeds.values())))
        result[names] = np.array(steps), np.array([[seed[step] for step in steps] for seed in seeds.values()])
    return result


def summary(rows: list[Row]) -> list[Row]:
    result = []
    for (env, label, _), (steps, values) in across_seeds(rows).items():
        for step, mean, low, high in zip(steps.tolist(), *stats.mean_interval(values), strict=True):
            row = {"env": env, "algorithm": label, "step": step, "n": len(values)}
            for i, name in enumerate(("estimate", "true_value", "bias")):
                row |= {name: mean[i], f"{name}_ci_low": low[i], f"{name}_ci_high": high[i]}
            result.append(row)
    return result


def draw(rows: list[Row], out: Path) -> None:
    series = across_seeds(rows)
    styles = plots.styles((label, algorithm) for _, label, algorithm in series)
    envs = list(dict.fromkeys(env for env, _, _ in series))
    figure, axes = plots.panels(2 * len(envs), columns=2)
    for (env, label, _), (steps, values) in series.items():
        left, right = axes[2 * envs.index(env) :][:2]
        plots.band(left, steps, values[..., 0], **styles[label])
        plots.band(left, steps, values[..., 1], **styles[label] | {"linestyle": ":"})
        plots.band(right, steps, values[..., 2], label=f"{label}, n = {len(values)}", **styles[label])
    for env, left, right in zip(envs, axes[::2], axes[1::2], strict=True):
        left.set(title=plots.text(env), ylabel="Estimate (line) and true value (dots)")
        right.set(title=plots.text(env), ylabel="Bias: estimate − true value")
        right.axhline(0, color="black", linewidth=0.6)
        plots.legend(right)
    for ax in axes:
        plots.steps_axis(ax)
    plots.save(figure, out, "bias")


def main(args: Args) -> None:
    if not args.folders or min(args.states, args.episodes) < 1:
        raise BenchmarkError("Name at least one folder, and keep --states and --episodes at 1 or more.")
    torch.set_num_threads(1)
    work = []
    for group in group_runs(find_runs(args.folders), args.pool):
        for run in group.runs:
            if not run.snapshots():
                raise BenchmarkError(f"{run.folder} has no snapshots. Train a new run with --snapshot-frequency.")
            if run.config["gamma"] == 1:
                raise BenchmarkError(f"{run.folder} has no discounted return. Train with a --gamma below 1.")
            if not run.finished:
                note(f"{run.folder} is unfinished, and isn't averaged with finished runs.")
            Policy(run, args.script, max(run.snapshots()))  # so that a missing script shows before any long work
            work.append((run, {"seed": run.seed, "env": group.env, "label": group.label, "algorithm": group.algorithm}))
        if not set.intersection(*(set(run.snapshots()) for run in group.runs)):
            raise BenchmarkError(f"The seeds of {group.label} share no snapshot. Train with one --snapshot-frequency.")

    args.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tqdm(total=sum(len(run.snapshots()) for run, _ in work), unit="snapshot", disable=None) as bar:
        for run, names in work:
            policy = Policy(run, args.script, max(run.snapshots()))
            for step in run.snapshots():
                rows.append({"run": str(run.folder)} | measure(policy, step, args) | names)
                bar.update()
            tables.write_csv(args.out / "bias.csv", rows)
            bar.write(f"{run.folder}: bias {rows[-1]['bias']:+.2f} at step {step}")
    tables.write_csv(args.out / "bias_summary.csv", summary(rows))
    draw(rows, args.out)
    print(f"Wrote bias.csv, bias_summary.csv and the plots to {args.out}.")
