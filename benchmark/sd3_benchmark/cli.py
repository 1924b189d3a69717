"""The `sd3-benchmark` command. A subcommand is a module with `Args` and `main(args)`, imported only when called."""

import argparse
import importlib
import sys
import warnings
from typing import NamedTuple

import tyro

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import outlets
from sd3_extras import Refusal


class Command(NamedTuple):
    module: str
    summary: str
    passes_flags_on: bool = False  # its `main` also takes the flags that its `Args` lacks


COMMANDS = {
    "check": Command("checking.check", "test that your copy of a script repeats, resumes, replays and loads", True),
    "run": Command("launching.sweep", "train a grid of algorithms, environments and seeds, here or on SLURM", True),
    "experiment": Command("launching.experiments", "train one of the paper's experiments, and draw its figures", True),
    "compare": Command("results.compare", "tables and learning curves from run folders and other code's results"),
    "upload": Command("publishing.upload", "send wandb what it lacks of run folders, tracked or not"),
    "report": Command("publishing.report", "publish a wandb report with the tables and curves of compare"),
    "evaluate": Command("analyses.evaluate", "play a trained policy, and record videos"),
    "bias": Command("analyses.bias", "the critic's estimate against the true value, over training"),
    "landscape": Command("analyses.landscape", "the actor's loss around and between two runs' policies"),
    "theory": Command("analyses.theory", "the paper's Theorems 1 and 2, computed"),
    "speed": Command("timing.speed", "time training beside plain PyTorch, Stable-Baselines3 and SBX", True),
}


def dispatch(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("sd3-benchmark", description="Run, compare and analyse sd3-rl's training scripts.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary, add_help=False)
    name, *flags = arguments or ["--help"]
    parser.parse_args([name])

    command = COMMANDS[name]
    module = importlib.import_module(f"sd3_benchmark.{command.module}")
    warnings.filterwarnings("ignore", ".*is out of date")  # after gymnasium has added its own filter
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    prog = f"sd3-benchmark {name}"
    if command.passes_flags_on:
        flags = [flag for flag in flags if flag != "--"]
        args, other_flags = tyro.cli(module.Args, args=flags, prog=prog, return_unknown_args=True)
        module.main(args, other_flags)
    else:
        module.main(tyro.cli(module.Args, args=flags, prog=prog))


def main(argv: list[str] | None = None) -> None:
    try:
        with outlets():
            dispatch(sys.argv[1:] if argv is None else argv)
    except (BenchmarkError, Refusal, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
