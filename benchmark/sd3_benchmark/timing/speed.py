"""`sd3-benchmark speed`: time real training steps beside other implementations, in turns within one run."""

import importlib.util
import itertools
import math
import multiprocessing
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import ALGORITHMS

PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}


@dataclass
class Args:
    """Time training steps: one action, one environment step and one update. All other flags go on to the scripts.

    Each implementation trains in a process of its own, and they take turns, so that a noisy machine slows all alike.
    """

    algorithms: tuple[str, ...] = ("sd3",)  # any of ddpg, sd2, td3, td3k, sac and sd3
    env_ids: tuple[str, ...] = ("Hopper-v4",)  # the environments
    against: tuple[Literal["plain", "sb3", "sbx"], ...] = ("plain", "sb3", "sbx")  # peers count where installed
    rounds: int = 7  # turns of each implementation
    seconds: float = 1.0  # the length of a turn
    resume: Path | None = None  # time a copy of this run from its checkpoint, in place of --algorithms and --env-ids


def serve(*arguments: Any) -> None:
    from sd3_benchmark.timing import trainers  # only the workers need PyTorch

    trainers.serve(*arguments)


def measure(algorithm: str, env_id: str, args: Args, flags: list[str]) -> dict[str, list[dict[str, Any]]]:
    """Each implementation's report on each of its turns."""
    peers = [name for name in PEERS if algorithm in ("ddpg", "td3", "sac") and importlib.util.find_spec(PEERS[name])]
    names = ["ours", *(name for name in ["plain", *peers] if name in args.against)]
    context, pipes = multiprocessing.get_context("spawn"), {}
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in names:
            pipes[name], theirs = context.Pipe()
            worker = context.Process(target=serve, args=(theirs, name, algorithm, env_id, flags, args.resume, scratch))
            worker.start()
            theirs.close()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        try:
            for name in names:
                pipes[name].recv()  # warmed up
            for _, name in itertools.product(range(args.rounds), names):
                pipes[name].send(args.seconds)
                turns[name].append(pipes[name].recv())
        except (EOFError, ConnectionError):
            raise BenchmarkError(f"{algorithm} ({name}) stopped on {env_id}, for the reason above.") from None
    return turns


def main(args: Args, flags: list[str]) -> None:
    cases = list(itertools.product(args.algorithms, args.env_ids))
    if args.resume:
        run = Run(args.resume)
        cases = [(run.algorithm, run.env_id)]
    if not cases or any(algorithm not in ALGORITHMS for algorithm, _ in cases):
        raise BenchmarkError(f"Name an environment, and algorithms from {', '.join(ALGORITHMS)}.")
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        raise BenchmarkError("--rounds and --seconds must be above 0.")
    print("| Algorithm | Environment | Device | Implementation | Steps/s | Ours is faster by (range) | Peak MB |")
    print("|---|---|---|---|--:|--:|--:|", flush=True)
    for algorithm, env_id in cases:
        turns = measure(algorithm, env_id, args, flags)
        for name, reports in turns.items():
            ratios = [ours["speed"] / theirs["speed"] for ours, theirs in zip(turns["ours"], reports, strict=True)]
            ratio = "" if name == "ours" else f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            speed, last = median(report["speed"] for report in reports), reports[-1]
            cells = [algorithm, env_id, last["device"], name, f"{speed:.1f}", ratio, f"{last['peak'] / 1e6:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
