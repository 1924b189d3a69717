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
from sd3_benchmark.scripts import ALGORITHMS, find_script
from sd3_benchmark.timing.cases import PEERS, WITHOUT, Case, Speedup
from sd3_benchmark.timing.pacing import Turn
lazy from sd3_benchmark.timing import trainers  # only the workers need PyTorch


@dataclass
class Args:
    """Time training steps: one action, one environment step and one update. All other flags go on to the scripts.

    Each implementation trains in a process of its own, and they take turns, so that a noisy machine slows all alike.
    """

    algorithms: tuple[str, ...] = ("sd3",)  # any of ddpg, sd2, td3, td3k, sac and sd3
    env_ids: tuple[str, ...] = ("Hopper-v4",)  # the environments
    against: tuple[Literal["plain", "sb3", "sbx"], ...] = ("plain", "sb3", "sbx")  # peers count where installed
    without: tuple[Speedup, ...] = ()  # also time ours with each of these speed-ups alone switched off
    rounds: int = 7  # turns of each implementation
    seconds: float = 1.0  # the length of a turn
    resume: Path | None = None  # time a copy of this run from its checkpoint, in place of --algorithms and --env-ids
    script: Path | None = None  # time this copy of the one algorithm's script, in place of ours


def serve(*arguments: Any) -> None:
    """Naming `trainers.serve` as the target would import PyTorch in the parent too."""
    trainers.serve(*arguments)


def measure(case: Case, args: Args) -> dict[str, list[Turn]]:
    """Each implementation's turns."""
    others = ["plain"]
    if case.algorithm in ("ddpg", "td3", "sac"):
        others += [name for name, package in PEERS.items() if importlib.util.find_spec(package)]
    names = ["ours", *(name for name in others if name in args.against)]
    names += [WITHOUT + speedup for speedup in args.without]
    context = multiprocessing.get_context("spawn")
    pipes = {}
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            for name in names:
                pipes[name], theirs = context.Pipe()
                worker = context.Process(target=serve, args=(theirs, name, case, scratch))
                worker.start()
                theirs.close()
                stack.callback(worker.join)
                stack.callback(worker.kill)
                pipes[name].recv()  # warmed up
            for _, name in itertools.product(range(args.rounds), names):
                pipes[name].send(args.seconds)
                turns[name].append(pipes[name].recv())
        except EOFError, ConnectionError:
            raise BenchmarkError(f"{case.algorithm} ({name}) stopped on {case.env_id}, for the reason above.") from None
    return turns


def advantage(ours: list[Turn], theirs: list[Turn]) -> str:
    ratios = [mine.speed / other.speed for mine, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def main(args: Args, flags: list[str]) -> None:
    algorithms = args.algorithms
    env_ids = args.env_ids
    if args.resume:
        run = Run(args.resume)
        algorithms = algorithms if args.script else (run.algorithm,)
        env_ids = (run.env_id,)
    if not (algorithms and env_ids and set(algorithms) <= ALGORITHMS.keys()):
        raise BenchmarkError(f"Name an environment, and algorithms from {', '.join(ALGORITHMS)}.")
    if args.script and len(algorithms) > 1:
        raise BenchmarkError("With --script, name the one algorithm that it is a copy of.")
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        raise BenchmarkError("--rounds and --seconds must be above 0.")

    print("| Algorithm | Environment | Device | Implementation | Steps/s | Ours is faster by (range) | MB |")
    print("|---|---|---|---|--:|--:|--:|", flush=True)
    for algorithm, env_id in itertools.product(algorithms, env_ids):
        script = find_script(str(args.script or algorithm))
        all_turns = measure(Case(algorithm, script, env_id, flags, args.resume), args)
        for name, turns in all_turns.items():
            speed = median(turn.speed for turn in turns)
            ratio = "" if name == "ours" else advantage(all_turns["ours"], turns)
            memory = max(turn.memory for turn in turns)
            cells = [algorithm, env_id, turns[0].device, name, f"{speed:.1f}", ratio, f"{memory / 1e6:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
