"""`sd3-benchmark upload`: send wandb what it lacks of run folders."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.publishing.project import TrackedRun, runs_in_folders, tracked_runs
from sd3_benchmark.results.runs import Run
from sd3_extras import Refusal, claim
from sd3_extras.tracking import client, uploading


@dataclass
class Args:
    """Send runs to wandb, whether or not they were tracked. What it has already isn't sent again."""

    folders: Positional[tuple[Path, ...]]  # run folders, and folders that hold them
    wandb_project_name: str | None = None  # the wandb project; None is the one in each run's config.json
    wandb_entity: str | None = None  # the wandb team or user; None is the one in each run's config.json
    new: bool = False  # make new wandb runs, as is needed once the old ones are deleted


def is_complete(tracked: TrackedRun | None, run: Run) -> bool:
    """wandb has more than the folder where a copy of the folder was extended."""
    return tracked is not None and tracked.finished and tracked.last_step >= run.total_timesteps


def send_finished(run: Run, place: uploading.Place, new: bool) -> str:
    evaluations = len(run.curve.steps)  # which names any damage
    uploading.upload(run.folder, place, run.total_timesteps + 1, new)
    return f"{evaluations} evaluations"


def send_unfinished(run: Run, place: uploading.Place, new: bool) -> str:
    from sd3_extras.checkpoints import load_tensors  # it imports PyTorch

    with claim.locked(run.folder):
        step = load_tensors(run.folder / "checkpoint.pt")["steps"]
        uploading.upload(run.folder, place, step, new)
    return f"unfinished, up to its checkpoint at step {step}"


def main(args: Args) -> None:
    runs = runs_in_folders(args.folders)
    if not client.is_online():
        raise BenchmarkError("wandb is offline or disabled here. Unset WANDB_MODE, or run `wandb online`.")
    client.log_in()

    held_in = cache(tracked_runs)
    sent = 0
    complete = 0
    failures = []
    for run in sorted(runs, key=lambda run: run.total_timesteps):  # copies share an id, and the longest is to win
        place = uploading.Place.of(run.config, args.wandb_project_name, args.wandb_entity)
        if not args.new and is_complete(held_in(*place).get(run.config.get("run_id", "")), run):
            complete += 1
        elif not (run.finished or (run.folder / "checkpoint.pt").exists()):
            note(f"Left out {run.folder}: it is unfinished, and has no checkpoint.")
        else:
            send = send_finished if run.finished else send_unfinished
            try:
                print(f"{run.folder}: {send(run, place, args.new)}")
                sent += 1
            except (Refusal, BenchmarkError) as error:
                failures.append(f"Didn't send {run.folder}: {error}")
                if isinstance(error, client.Outage):
                    break
    print(f"Sent {sent} of {len(runs)} runs. wandb had {complete} already.")
    if failures:
        raise BenchmarkError("\n".join(failures))
