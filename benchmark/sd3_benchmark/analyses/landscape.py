"""`sd3-benchmark landscape`: the actor's loss around and between two runs' policies (the paper's Appendix B.1)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import tqdm
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy
from sd3_benchmark.console import note
from sd3_benchmark.results.display import plots, tables
from sd3_benchmark.results.display.tables import Row
from sd3_benchmark.results.labels import NAMES, Setup, env_names
from sd3_benchmark.results.runs import Run

Loss = Callable[[Tensor], float]
COLOURS = ("#0072B2", "#E69F00", "#009E73")


@dataclass
class Args:
    """Perturb the baseline's actor φ₀ and the softmax run's actor φ₁ in random directions, and walk between them."""

    baseline_run: Positional[Path]  # a run of DDPG, TD3 or TD3-K
    softmax_run: Positional[Path]  # a run of SD2 or SD3, from the same seed
    out: Path = Path("figures")  # the folder for the tables and the plot
    alpha: float = 0.5  # the length α of a perturbation
    directions: int = 500  # random directions
    states: int = 256  # states on which the loss is measured, half from each policy
    flat: float = 1e-4  # a direction is flat if the loss changes by less than this both ways
    step: int | None = None  # use both runs' snapshots at this step, not model.pt
    script: tuple[Path, ...] = ()  # the scripts that trained the runs, unless they are ours


@dataclass
class Side:
    """One of the two runs, in float64, because float32 would round a flat region's changes to noise."""

    name: str
    symbol: str  # for its actor's parameters
    actor: nn.Module
    critic: nn.Module
    phi: Tensor

    @classmethod
    def of(cls, policy: Policy, symbol: str) -> Side:
        algorithm = Setup(policy.run.config).algorithm
        actor = first(policy, "actor").double()
        critic = first(policy, "critic").double()
        return cls(NAMES.get(algorithm, algorithm), symbol, actor, critic, parameters_to_vector(actor.parameters()))


def first(policy: Policy, role: str) -> nn.Module:
    return getattr(policy.agent, role) if hasattr(policy.agent, role) else getattr(policy.agent, f"{role}s")[0]


def actor_loss(actor: nn.Module, critic: nn.Module, states: Tensor) -> Loss:
    def loss(phi: Tensor) -> float:
        vector_to_parameters(phi, actor.parameters())
        return -critic(states, actor(states)).mean().item()

    return loss


def perturb(loss: Loss, phi: Tensor, alpha: float, directions: int, title: str = "") -> np.ndarray:
    """L(φ + αd) - L(φ) and L(φ - αd) - L(φ) for random unit directions d, which are the same in every call."""
    generator = torch.Generator().manual_seed(0)
    changes = []
    for _ in tqdm(range(directions), title, leave=False, disable=None):
        d = torch.randn(len(phi), generator=generator).to(phi.dtype)
        changes.append([loss(phi + sign * alpha / d.norm() * d) for sign in (1, -1)])
    return np.array(changes) - loss(phi)


def shares(changes: np.ndarray, flat: float) -> dict[str, float]:
    """A direction descends if the loss falls either way, and otherwise ascends if it rises either way."""
    descends = changes.min(axis=1) < -flat
    ascends = ~descends & (changes.max(axis=1) > flat)
    return {"descend": descends.mean(), "ascend": ascends.mean(), "flat": (~descends & ~ascends).mean()}


def visited_states(policies: list[Policy], count: int) -> Tensor:
    torch.manual_seed(0)
    samples = []
    for policy, share in zip(policies, (count // 2, count - count // 2), strict=True):
        states = torch.from_numpy(np.array([step.state for seed in range(5) for step in policy.explore(seed)]))
        samples.append(states[torch.randint(len(states), (share,))])
    return torch.cat(samples)


def check_pair(baseline: Policy, softmax: Policy, step: int | None) -> None:
    runs = [baseline.run, softmax.run]
    envs = env_names([Setup(run.config) for run in runs])
    if envs[0] != envs[1]:
        raise BenchmarkError(f"The runs don't share an environment: {' and '.join(envs)}. Train with one --env-id.")
    if str(first(baseline, "actor")) != str(first(softmax, "actor")):
        advice = "Train one kind of actor, with one --hidden-sizes."
        raise BenchmarkError(f"The actors don't share an architecture. {advice}")
    alike = all(run.finished for run in runs) and baseline.run.total_timesteps == softmax.run.total_timesteps
    if step is None and not alike:
        progress = " and ".join(f"{run.last_step} of {run.total_timesteps}" for run in runs)
        note(f"The runs are unfinished or differ in length: they are at step {progress}. See --step.")
    if baseline.run.seed != softmax.run.seed:
        seeds = f"{baseline.run.seed} and {softmax.run.seed}"
        note(f"The runs don't share a seed ({seeds}), so their actors had different starts. See --seed.")


def draw(clouds: list[Row], line: list[Row], out: Path) -> None:
    figure = plots.panels(2)
    scatter, path = figure.axes
    for label, marker, colour in zip(dict.fromkeys(row["cloud"] for row in clouds), "^os", COLOURS, strict=True):
        points = np.array([[row["plus"], row["minus"]] for row in clouds if row["cloud"] == label], float)
        scatter.plot(*points.T, marker, color=colour, markersize=3.5, alpha=0.55, label=label)
    scatter.axhline(0, color="black", linewidth=0.6)
    scatter.axvline(0, color="black", linewidth=0.6)
    scatter.set(xlabel="L(φ + αd) − L(φ)", ylabel="L(φ − αd) − L(φ)", title="Random perturbations")
    scatter.locator_params(nbins=5)
    for label, colour in zip(dict.fromkeys(row["loss"] for row in line), COLOURS, strict=False):
        points = np.array([[row["t"], row["value"]] for row in line if row["loss"] == label], float)
        path.plot(*points.T, color=colour, label=label)
    path.set(xlabel="t", ylabel="L((1 − t) φ₀ + t φ₁)", title="From the baseline's actor to the softmax run's")
    plots.legend(scatter)
    plots.legend(path)
    plots.save(figure, out, "landscape")


def interpolate(baseline: Side, softmax: Side, states: Tensor) -> list[Row]:
    rows = []
    for side in (baseline, softmax):
        loss = actor_loss(side.actor, side.critic, states)
        for t in np.linspace(0, 1, 51).tolist():
            rows.append({"loss": f"{side.name} loss", "t": t, "value": loss(baseline.phi.lerp(softmax.phi, t))})
    return rows


def main(args: Args) -> None:
    if not (0 < args.alpha < math.inf and 0 <= args.flat < math.inf and args.directions > 0 and args.states > 1):
        raise BenchmarkError("--alpha and --directions must be above 0, --flat 0 or more, and --states 2 or more.")
    torch.set_num_threads(1)
    policies = [Policy(Run(folder), args.script, args.step) for folder in (args.baseline_run, args.softmax_run)]
    check_pair(policies[0], policies[1], args.step)
    states = visited_states(policies, args.states).double()
    baseline = Side.of(policies[0], "φ₀")
    softmax = Side.of(policies[1], "φ₁")
    if baseline.name == softmax.name:
        baseline.name += " (first)"
        softmax.name += " (second)"

    args.out.mkdir(parents=True, exist_ok=True)
    clouds = []
    directions = []
    for judge, centre in ((baseline, baseline), (softmax, softmax), (softmax, baseline)):
        label = f"{judge.name} loss at {centre.symbol}"
        loss = actor_loss(centre.actor, judge.critic, states)
        changes = perturb(loss, centre.phi, args.alpha, args.directions, label)
        clouds += [{"cloud": label, "plus": plus, "minus": minus} for plus, minus in changes.tolist()]
        by_kind = shares(changes, args.flat)
        directions.append({"cloud": label} | by_kind)
        print(f"{label}: {', '.join(f'{share:.1%} {kind}' for kind, share in by_kind.items())}")
    line = interpolate(baseline, softmax, states)
    tables.write_csv(args.out / "perturbations.csv", clouds)
    tables.write_csv(args.out / "interpolation.csv", line)
    tables.write_csv(args.out / "directions.csv", directions)
    draw(clouds, line, args.out)
    print(f"Wrote the tables and the plot to {args.out}.")
