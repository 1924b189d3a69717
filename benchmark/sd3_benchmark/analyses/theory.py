"""`sd3-benchmark theory`: the paper's Theorems 1 and 2 on MoveCar, with the scripts' own softmax operator.

Each point of the action grid stands for an equal share of the action volume, so integrals are exact sums.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor
from tqdm import tqdm

import movecar_env
from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.display import plots, tables
from sd3_benchmark.results.display.tables import Row
from sd3_benchmark.scripts import find_script, import_script

Operator = Callable[[Tensor, float], Tensor]
# MoveCar's actions in their own unit, and in one ten times as long: the operator is the same, the bounds are not.
VOLUMES = (2.0, 0.2)
ROUNDING = 1e-9


@dataclass
class Args:
    """Compute both theorems' errors and bounds, and say where a bound fails."""

    out: Path = Path("figures")  # the folder for the tables and the plot
    betas: tuple[float, ...] = (0.1, 1, 10, 100, 1000)  # the values of β for value iteration
    epsilon: float = 0.01  # the theorems' ε
    gamma: float = 0.99  # the discount factor
    iterations: int = 1000  # steps of value iteration
    resolution: int = 50  # grid points per unit of position and of action; even, to fall on the rewards' edges
    script: str = "sd3"  # the algorithm or file whose `softmax_value` is used


class FiniteMoveCar:
    """MoveCar with finitely many positions and actions."""

    def __init__(self, resolution: int, gamma: float) -> None:
        self.gamma = gamma
        self.positions = np.arange(int(movecar_env.LENGTH) * resolution + 1) / resolution
        actions = np.arange(-resolution, resolution + 1) / resolution
        successors = np.rint(movecar_env.move(self.positions[:, None], actions) * resolution).astype(int)
        self.successors = torch.from_numpy(successors)
        self.rewards = torch.from_numpy(movecar_env.reward_at(self.positions[successors]))
        self.start = round(movecar_env.START * resolution)

    def q(self, values: Tensor) -> Tensor:
        return self.rewards + self.gamma * values[self.successors]

    def optimal_values(self) -> Tensor:
        """Exact: a best path ends by staying in a rewarding zone, which is at most ten moves away."""
        values = torch.from_numpy(movecar_env.reward_at(self.positions)) / (1 - self.gamma)
        for _ in range(2 * int(movecar_env.LENGTH)):
            values = self.q(values).amax(dim=-1)
        return values


class Gap(NamedTuple):
    size: Tensor  # max Q - softmax Q
    bound: Tensor


@dataclass
class Iteration:
    """Softmax value iteration at one β."""

    beta: float
    errors: np.ndarray  # the largest one after each step
    bounds: dict[float, np.ndarray]  # by volume
    values: Tensor  # after the last step

    @property
    def steps(self) -> np.ndarray:
        return np.arange(1, len(self.errors) + 1)

    def fails(self, volume: float) -> np.ndarray:
        return self.errors > self.bounds[volume] + ROUNDING

    def verdict(self, volume: float) -> str:
        steps = self.steps[self.fails(volume)]
        outcome = f"fails at iterations {steps[0]} to {steps[-1]}" if len(steps) else "holds"
        return f"{outcome} for vol(A) = {volume:g}"

    def rows(self) -> list[Row]:
        return [
            {"beta": self.beta, "volume": volume, "iteration": i + 1, "error": error, "bound": self.bounds[volume][i]}
            for i, error in enumerate(self.errors)
            for volume in VOLUMES
        ]


def log_share(q: Tensor, epsilon: float) -> Tensor:
    """ln(F(ε) / vol(A)): the share of the actions whose Q is within ε of the best."""
    return (q >= q.amax(dim=-1, keepdim=True) - epsilon).double().mean(dim=-1).log()


def theorem1(operator: Operator, q: Tensor, beta: float, epsilon: float, volume: float) -> Gap:
    bound = (volume - 1 - math.log(volume) - log_share(q, epsilon)) / beta + epsilon
    return Gap(q.amax(dim=-1) - operator(q, beta), bound)


def theorem2(operator: Operator, task: FiniteMoveCar, beta: float, epsilon: float, iterations: int) -> Iteration:
    """Softmax value iteration from V = 0."""
    gamma = task.gamma
    optimal = task.optimal_values()
    values = torch.zeros_like(optimal)
    errors = np.empty(iterations)
    bounds = {volume: np.empty(iterations) for volume in VOLUMES}
    log_shares = 0.0
    for t in range(1, iterations + 1):
        q = task.q(values)
        values = operator(q, beta)
        errors[t - 1] = (values - optimal).abs().max().item()
        log_shares = gamma * log_shares + log_share(q, epsilon).min().item()
        initial = gamma**t * optimal.max().item()
        for volume in VOLUMES:
            log_f = log_shares + math.log(volume) * (1 - gamma**t) / (1 - gamma)  # Σ γ^(t-k) min ln F(Q_k)
            bounds[volume][t - 1] = initial + (beta * epsilon + volume - 1) / (beta * (1 - gamma)) - log_f / beta
    return Iteration(beta, errors, bounds, values)


def check_theorem1(operator: Operator, task: FiniteMoveCar, epsilon: float) -> list[Row]:
    """Print where it fails on the optimal Q, and return the gaps and bounds at the start."""
    q = task.q(task.optimal_values())
    rows = []
    failures = []
    for volume in VOLUMES:
        for beta in np.logspace(-2, 4, 25).tolist():
            gap = theorem1(operator, q, beta, epsilon, volume)
            at_start = {"gap": gap.size[task.start].item(), "bound": gap.bound[task.start].item()}
            rows.append({"beta": beta, "volume": volume} | at_start)
            fails = (gap.size < -ROUNDING) | (gap.size > gap.bound + ROUNDING)
            x = task.positions[fails.numpy()]
            if len(x):
                failures.append(f"Theorem 1 fails for vol(A) = {volume:g}, β = {beta:g}, x = {x[0]} to {x[-1]}.")
    print("\n".join(failures) or "Theorem 1 holds at every position, β and volume.")
    return rows


def draw_gaps(ax: Axes, gaps: list[Row]) -> None:
    for volume, dashes in zip(VOLUMES, ("--", ":"), strict=True):
        rows = [row for row in gaps if row["volume"] == volume]
        betas = [row["beta"] for row in rows]
        ax.plot(betas, [row["bound"] for row in rows], dashes, color="black", label=f"bound, vol(A) = {volume:g}")
    ax.loglog(betas, [max(row["gap"], 1e-6) for row in rows], color=plots.COLOURS["sd3"], label="max Q − softmax Q")
    ax.set(title="Theorem 1, on Q* at the start", xlabel="β", ylim=(1e-4, None))
    plots.legend(ax)


def draw_values(ax: Axes, iterations: list[Iteration], colours: np.ndarray, task: FiniteMoveCar) -> None:
    ax.plot(task.positions, task.optimal_values(), color="black", linewidth=3, label="V*")
    for iteration, colour in zip(iterations, colours, strict=True):
        ax.plot(task.positions, iteration.values, color=colour, label=f"β = {iteration.beta:g}")
    ax.set(title=f"Softmax value iteration after {len(iterations[0].steps)} steps", xlabel="Position", ylabel="Value")
    plots.legend(ax)


def draw_errors(ax: Axes, iterations: list[Iteration], colours: np.ndarray, volume: float) -> None:
    for iteration, colour in zip(iterations, colours, strict=True):
        bounds = iteration.bounds[volume]
        fails = iteration.fails(volume)
        ax.plot(iteration.steps, iteration.errors, color=colour)
        ax.plot(iteration.steps, bounds, "--", color=colour)
        ax.plot(iteration.steps[fails], bounds[fails], color="red", linewidth=4, alpha=0.4)
    ax.set(title=f"Theorem 2, vol(A) = {volume:g}", xlabel="Iteration", xscale="log", yscale="symlog")
    ax.set_ylabel("Error (line) and bound (dashes; red: fails)")


def draw(gaps: list[Row], iterations: list[Iteration], task: FiniteMoveCar, out: Path) -> None:
    figure = plots.panels(4, columns=2)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(iterations)))
    draw_gaps(figure.axes[0], gaps)
    draw_values(figure.axes[1], iterations, colours, task)
    for ax, volume in zip(figure.axes[2:], VOLUMES, strict=True):
        draw_errors(ax, iterations, colours, volume)
    plots.save(figure, out, "theory")


def main(args: Args) -> None:
    positives = [*args.betas, args.epsilon, args.iterations, args.resolution]
    if not args.betas or not all(0 < number < math.inf for number in positives):
        raise BenchmarkError("--betas, --epsilon, --iterations and --resolution must be finite and above 0.")
    if not 0 <= args.gamma < 1 or args.resolution % 2:
        raise BenchmarkError("--gamma must be at least 0 and below 1, and --resolution even.")
    operator = getattr(import_script(find_script(args.script)), "softmax_value", None)
    if operator is None:
        raise BenchmarkError(f"{args.script} has no softmax_value. Name a softmax script with --script.")
    torch.set_num_threads(1)
    task = FiniteMoveCar(args.resolution, args.gamma)

    gaps = check_theorem1(operator, task, args.epsilon)
    iterations = []
    for beta in tqdm(dict.fromkeys(args.betas), "Value iteration", leave=False, disable=None):
        iteration = theorem2(operator, task, beta, args.epsilon, args.iterations)
        iterations.append(iteration)
        verdicts = ", and ".join(iteration.verdict(volume) for volume in VOLUMES)
        tqdm.write(f"β = {beta:g}: final error {iteration.errors[-1]:.3g}. Theorem 2 {verdicts}.")

    args.out.mkdir(parents=True, exist_ok=True)
    tables.write_csv(args.out / "theorem1.csv", gaps)
    tables.write_csv(args.out / "theorem2.csv", [row for iteration in iterations for row in iteration.rows()])
    draw(gaps, iterations, task, args.out)
    print(f"Wrote the tables and the plot to {args.out}.")
