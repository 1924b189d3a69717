"""`sd3-benchmark theory`: the paper's Theorems 1 and 2 on MoveCar, with the scripts' own softmax operator.

Each point of the action grid stands for an equal share of the action volume, so integrals are exact sums.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import movecar_env
from sd3_benchmark import BenchmarkError
from sd3_benchmark.results import plots, tables
from sd3_benchmark.results.tables import Row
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


class Grid:
    """MoveCar with finitely many positions and actions."""

    def __init__(self, resolution: int, gamma: float) -> None:
        self.positions = np.arange(int(movecar_env.LENGTH) * resolution + 1) / resolution
        actions = np.arange(-resolution, resolution + 1) / resolution
        successors = np.rint(movecar_env.move(self.positions[:, None], actions) * resolution).astype(int)
        self.successors, self.gamma = torch.from_numpy(successors), gamma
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


def log_share(q: Tensor, epsilon: float) -> Tensor:
    """ln(F(ε) / vol(A)): the share of the actions whose Q is within ε of the best."""
    return (q >= q.amax(dim=-1, keepdim=True) - epsilon).double().mean(dim=-1).log()


def theorem1(operator: Operator, q: Tensor, beta: float, epsilon: float, volume: float) -> tuple[Tensor, Tensor]:
    """max Q - softmax Q, and its bound."""
    bound = (volume - 1 - math.log(volume) - log_share(q, epsilon)) / beta + epsilon
    return q.amax(dim=-1) - operator(q, beta), bound


def theorem2(operator: Operator, grid: Grid, beta: float, epsilon: float, iterations: int) -> Iterator[Row]:
    """Softmax value iteration from V = 0: at each step its largest error, and the bound for each of VOLUMES."""
    optimal, gamma = grid.optimal_values(), grid.gamma
    values, log_shares = torch.zeros_like(optimal), 0.0
    for t in range(1, iterations + 1):
        q = grid.q(values)
        values, log_shares = operator(q, beta), gamma * log_shares + log_share(q, epsilon).min().item()
        error, initial = (values - optimal).abs().max().item(), gamma**t * optimal.max().item()
        for volume in VOLUMES:
            log_f = log_shares + math.log(volume) * (1 - gamma**t) / (1 - gamma)  # Σ γ^(t-k) min ln F(Q_k)
            bound = initial + (beta * epsilon + volume - 1) / (beta * (1 - gamma)) - log_f / beta
            yield {"beta": beta, "volume": volume, "iteration": t, "error": error, "bound": bound, "values": values}


def draw(gaps: list[Row], errors: list[Row], grid: Grid, out: Path) -> None:
    figure, (first, values, *second) = plots.panels(4, columns=2)
    for volume, dashes in zip(VOLUMES, ("--", ":"), strict=True):
        beta, gap, bound = np.array([[r["beta"], r["gap"], r["bound"]] for r in gaps if r["volume"] == volume]).T
        first.plot(beta, bound, dashes, color="black", label=f"bound, vol(A) = {volume:g}")
    first.loglog(beta, gap.clip(min=1e-6), color=plots.COLOURS["sd3"], label="max Q − softmax Q")
    first.set(title="Theorem 1, on Q* at the start", xlabel="β", ylim=(1e-4, None))

    betas = list(dict.fromkeys(row["beta"] for row in errors))
    values.plot(grid.positions, grid.optimal_values(), color="black", linewidth=3, label="V*")
    for beta, colour in zip(betas, matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(betas))), strict=True):
        for ax, volume in zip(second, VOLUMES, strict=True):
            rows = [row for row in errors if (row["beta"], row["volume"]) == (beta, volume)]
            t, error, bound = np.array([[row["iteration"], row["error"], row["bound"]] for row in rows]).T
            ax.plot(t, error, color=colour)
            ax.plot(t, bound, "--", color=colour)
            ax.plot(t[error > bound + ROUNDING], bound[error > bound + ROUNDING], color="red", linewidth=4, alpha=0.4)
            ax.set(title=f"Theorem 2, vol(A) = {volume:g}", xlabel="Iteration", xscale="log", yscale="symlog")
            ax.set_ylabel("Error (line) and bound (dashes; red: fails)")
        values.plot(grid.positions, rows[-1]["values"], color=colour, label=f"β = {beta:g}")
    values.set(title=f"Softmax value iteration after {len(rows)} steps", xlabel="Position", ylabel="Value")
    plots.legend(first)
    plots.legend(values)
    plots.save(figure, out, "theory")


def main(args: Args) -> None:
    if not (
        args.betas and all(0 < x < math.inf for x in (*args.betas, args.epsilon, args.iterations, args.resolution))
    ):
        raise BenchmarkError("--betas, --epsilon, --iterations and --resolution must be finite and above 0.")
    if not 0 <= args.gamma < 1 or args.resolution % 2:
        raise BenchmarkError("--gamma must be at least 0 and below 1, and --resolution even.")
    if not (operator := getattr(import_script(find_script(args.script)), "softmax_value", None)):
        raise BenchmarkError(f"{args.script} has no softmax_value. Name a softmax script with --script.")
    torch.set_num_threads(1)
    grid, gaps, failures = Grid(args.resolution, args.gamma), [], []

    q = grid.q(grid.optimal_values())
    for volume in VOLUMES:
        for beta in np.logspace(-2, 4, 25).tolist():
            gap, bound = theorem1(operator, q, beta, args.epsilon, volume)
            gaps.append(
                {"beta": beta, "volume": volume, "gap": gap[grid.start].item(), "bound": bound[grid.start].item()}
            )
            if len(where := grid.positions[((gap < -ROUNDING) | (gap > bound + ROUNDING)).numpy()]):
                failures.append(
                    f"Theorem 1 fails for vol(A) = {volume:g}, β = {beta:g}, x = {where[0]} to {where[-1]}."
                )
    print("\n".join(failures) or "Theorem 1 holds at every position, β and volume.")

    errors = []
    for beta in tqdm(dict.fromkeys(args.betas), "Value iteration", leave=False, disable=None):
        errors += (rows := list(theorem2(operator, grid, beta, args.epsilon, args.iterations)))
        verdicts = []
        for volume in VOLUMES:
            steps = [r["iteration"] for r in rows if r["volume"] == volume and r["error"] > r["bound"] + ROUNDING]
            verdict = f"fails at iterations {steps[0]} to {steps[-1]}" if steps else "holds"
            verdicts.append(f"{verdict} for vol(A) = {volume:g}")
        tqdm.write(f"β = {beta:g}: final error {rows[-1]['error']:.3g}. Theorem 2 {', and '.join(verdicts)}.")

    args.out.mkdir(parents=True, exist_ok=True)
    tables.write_csv(args.out / "theorem1.csv", gaps)
    tables.write_csv(args.out / "theorem2.csv", [{k: v for k, v in row.items() if k != "values"} for row in errors])
    draw(gaps, errors, grid, args.out)
    print(f"Wrote the tables and the plot to {args.out}.")
