"""`sd3-benchmark upload`: send wandb what it lacks of run folders."""

import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.publishing.project import runs_in_folders, tracked_runs
from sd3_benchmark.results.runs import Run
from sd3_extras import Refusal, claim
from sd3_extras.tracking import client, uploading
lazy from sd3_extras.checkpoints import load_tensors  # it imports PyTorch


@dataclass
class Args:
    """Send runs to wandb, whether or not they were tracked. What it has already isn't sent again."""

    folders: Positional[tuple[Path, ...]]  # run folders, and folders that hold them
    wandb_project_name: str | None = None  # the wandb project; None is the one in each run's config.json
    wandb_entity: str | None = None  # the wandb team or user; None is the one in each run's config.json
    new: bool = False  # make new wandb runs, as is needed once the old ones are deleted


def place_of(run: Run, args: Args) -> uploading.Place:
    return uploading.Place.of(run.config, args.wandb_project_name, args.wandb_entity)


def incomplete(runs: list[Run], args: Args) -> list[Run]:
    """Those that wandb doesn't have to their end. It has more where a copy of the folder was extended."""
    held_in = cache(tracked_runs)
    lacking = []
    for run in runs:
        tracked = held_in(*place_of(run, args)).get(run.config.get("run_id", ""))
        if not (tracked and tracked.finished and tracked.last_step >= run.total_timesteps):
            lacking.append(run)
    return lacking


def never_arrived(sent: list[Run], args: Args) -> list[Run]:
    """The client raises nothing when wandb turns down a history, and wandb may take a moment to show one."""
    deadline = time.monotonic() + client.patience()
    runs = incomplete([Run(run.folder) for run in sent if run.finished], args)  # read anew, for their new ids
    while runs and time.monotonic() < deadline:
        time.sleep(1)
        runs = incomplete(runs, args)
    return runs


def send_finished(run: Run, place: uploading.Place, new: bool) -> str:
    evaluations = len(run.curve.steps)  # which names any damage
    uploading.upload(run.folder, place, run.total_timesteps + 1, new)
    return f"{evaluations} evaluations"


def send_unfinished(run: Run, place: uploading.Place, new: bool) -> str:
    with claim.locked(run.folder):
        step = load_tensors(run.folder / "checkpoint.pt")["steps"]
        uploading.upload(run.folder, place, step, new)
    return f"unfinished, up to its checkpoint at step {step}"


def main(args: Args) -> None:
    runs = runs_in_folders(args.folders)
    if not client.is_online():
        raise BenchmarkError("wandb is offline or disabled here. Unset WANDB_MODE, or run `wandb online`.")
    client.log_in()

    wanted = runs if args.new else incomplete(runs, args)
    sent = []
    failures: list[str] = []
    for run in sorted(wanted, key=lambda run: run.total_timesteps):  # copies share an id, and the longest is to win
        if not (run.finished or (run.folder / "checkpoint.pt").exists()):
            note(f"Left out {run.folder}: it is unfinished, and has no checkpoint.")
            continue
        send = send_finished if run.finished else send_unfinished
        try:
            print(f"{run.folder}: {send(run, place_of(run, args), args.new)}")
            sent.append(run)
        except client.Outage as error:
            raise BenchmarkError("\n".join([*failures, f"Stopped at {run.folder}: {error}"])) from error
        except (Refusal, BenchmarkError) as error:
            failures.append(f"Didn't send {run.folder}: {error}")

    lost = never_arrived(sent, args)
    failures += [f"wandb doesn't show all of {run.folder}. Try again, or see its logs in ./wandb." for run in lost]
    print(f"Sent {len(sent) - len(lost)} of {len(runs)} runs. wandb had {len(runs) - len(wanted)} already.")
    if failures:
        raise BenchmarkError("\n".join(failures))
