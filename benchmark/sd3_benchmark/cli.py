"""The `sd3-benchmark` command. A subcommand is a module with `Args` and `main(args)`, imported only when called."""

import argparse
import importlib
import sys
import warnings
from typing import NamedTuple

import tyro

from sd3_benchmark import BenchmarkError


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "run": Command("launching.sweep", "train a grid of algorithms, environments and seeds, here or on SLURM"),
    "compare": Command("results.compare", "tables and learning curves from run folders"),
    "report": Command("results.report", "build the wandb report"),
    "evaluate": Command("analyses.evaluate", "play a trained policy, and record videos"),
    "bias": Command("analyses.bias", "the critic's estimate against the true value, over training"),
    "landscape": Command("analyses.landscape", "the actor's loss around and between two runs' policies"),
    "theory": Command("analyses.theory", "the paper's Theorems 1 and 2, computed"),
    "speed": Command("timing.speed", "time training beside plain PyTorch, Stable-Baselines3 and SBX"),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("sd3-benchmark", description="Run, compare and analyse sd3-rl's training scripts.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, entry in COMMANDS.items():
        commands.add_parser(name, help=entry.summary, add_help=False)
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    parser.parse_args([command])

    module = importlib.import_module(f"sd3_benchmark.{COMMANDS[command].module}")
    warnings.filterwarnings("ignore", ".*is out of date")  # after gymnasium has added its own filter
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    prog = f"sd3-benchmark {command}"
    try:
        if command in ("run", "speed"):  # they pass the flags that they don't know on to the scripts
            flags = [flag for flag in flags if flag != "--"]
            module.main(*tyro.cli(module.Args, args=flags, prog=prog, return_unknown_args=True))
        else:
            module.main(tyro.cli(module.Args, args=flags, prog=prog))
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
