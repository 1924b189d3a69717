"""`sd3-benchmark report`: a wandb report with the tables and curves that `compare` would make."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional
lazy import wandb_workspaces.reports.v2 as wr  # it takes a second

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.publishing.project import TrackedRun, runs_in_folders, tracked_runs
from sd3_benchmark.results import compare
from sd3_benchmark.results.curves import Curves, labels_of
from sd3_benchmark.results.groups import Group, group_results
from sd3_benchmark.results.labels import IDENTIFYING, task_of
from sd3_benchmark.results.runs import Run
from sd3_benchmark.results.sources.result import Result
from sd3_extras.tracking import client
from sd3_extras.tracking.uploading import Place
lazy from sd3_benchmark.publishing.blocks import blocks_of

TITLE_LENGTH = 128  # wandb's limit
NEVER_POOLED = IDENTIFYING | {"env_version", "env_kwargs", "total_timesteps"}  # by --group-by


@dataclass
class Args:
    """Publish a report on the finished runs of a wandb project, and print its address."""

    folders: Positional[tuple[Path, ...]] = ()  # take only the runs in these folders
    wandb_entity: str | None = None  # the wandb team or user; None is the folders', or your default one
    wandb_project_name: str | None = None  # the wandb project; None is the folders', or sd3-rl
    env_ids: tuple[str, ...] = ()  # take only these environments
    leave_out: tuple[str, ...] = ()  # the ids of runs to leave out
    pool: tuple[str, ...] = ()  # average over runs that differ in these settings, in env_version or in script
    group_by: tuple[str, ...] = ()  # the other way round: pool every setting but these
    title: str = "SD3 and its baselines"  # the report's title
    dry_run: bool = False  # read the project, and write the report's definition to --out instead of publishing it
    out: Path = Path("report.json")  # the file for --dry-run


def place_of(args: Args, runs: list[Run]) -> Place:
    configs = [run.config for run in runs] or [{}]
    places = {Place.of(config, args.wandb_project_name, args.wandb_entity) for config in configs}
    if len(places) > 1:
        raise BenchmarkError(
            "These runs are in several wandb projects. Choose with --wandb-project-name and --wandb-entity."
        )
    return places.pop()


def chosen_runs(args: Args, runs: list[Run], place: Place) -> list[TrackedRun]:
    held = tracked_runs(*place)
    if not held:
        advice = "Check --wandb-project-name and --wandb-entity, or send runs with `sd3-benchmark upload`."
        raise BenchmarkError(f"wandb has no runs in a project {place.project}. {advice}")
    unknown = set(args.leave_out) - held.keys()
    if unknown:
        raise BenchmarkError(f"--leave-out: {place.project} has no run with the id {', '.join(sorted(unknown))}.")
    for run in runs:
        if run.config.get("run_id") not in held:
            note(f"Left out {run.folder}: it isn't in {place.project}. `sd3-benchmark upload` sends it.")
    ids = {run.config.get("run_id") for run in runs} if runs else held.keys()
    return [run for run in held.values() if run.id in ids and run.id not in args.leave_out]


def finished_results(runs: list[TrackedRun], env_ids: tuple[str, ...]) -> list[Result]:
    undescribed = [str(run) for run in runs if run.setup is None]
    if undescribed:
        advice = "If they are runs of our scripts, `sd3-benchmark upload` on their folders adds that"
        note(f"Left out {', '.join(undescribed)}: wandb doesn't know what code they ran. {advice}.")

    results = []
    missing = set(env_ids)
    for run in runs:
        if run.setup is None:
            continue
        names = {run.setup.config["env_id"], task_of(run.setup).env_id}  # with its module, and without
        if env_ids and names.isdisjoint(env_ids):
            continue
        if run.finished:
            results.append(run.result())
            missing -= names
        else:
            note(
                f"Left out {run}: unfinished, at step {max(run.last_step, 0)} of {run.setup.config['total_timesteps']}."
            )
    if missing:
        note(f"There is no finished run on {', '.join(sorted(missing))}.")
    if not results:
        raise BenchmarkError("No finished run is left to report on.")
    return results


def groups_of(results: list[Result], args: Args) -> list[Group]:
    pool = set(args.pool)
    if args.group_by:
        settings = {key for result in results for key in result.setup.settings}
        kept = {name.replace("-", "_") for name in args.group_by}
        unknown = kept - settings - IDENTIFYING
        if unknown:
            raise BenchmarkError(
                f"Can't group by {', '.join(sorted(unknown))}. Choose from {', '.join(sorted(settings))}."
            )
        pool |= settings - kept - NEVER_POOLED
    try:
        return group_results(results, pool)
    except BenchmarkError as error:
        raise BenchmarkError(str(error).replace("them out.", "them out, with --leave-out ID.")) from error


def main(args: Args) -> None:
    if len(args.title) > TITLE_LENGTH:
        raise BenchmarkError(f"--title may have {TITLE_LENGTH} characters at most.")
    runs = runs_in_folders(args.folders) if args.folders else []
    place = place_of(args, runs)
    groups = groups_of(finished_results(chosen_runs(args, runs, place), args.env_ids), args)
    curves = [Curves.of(group) for group in groups]
    options = compare.Args(folders=(), band="se")
    tables = compare.tables_of(compare.numbers_of(curves, options), labels_of(curves), options)

    blocks = blocks_of(groups, curves, list(tables.values()))
    with client.as_failure("Can't publish the report"):
        report = wr.Report(place.project, client.full_entity(place.entity), args.title, blocks=blocks, width="fluid")
        if not args.dry_run:
            print(report.save().url)
            return
    definition = report._to_model().model_dump_json(by_alias=True, exclude_none=True, indent=2)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(definition, encoding="utf-8")
    print(f"Wrote the report's definition to {args.out}.")
