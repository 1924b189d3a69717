"""`sd3-benchmark report`: a wandb report on the runs that were trained with --track."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sd3_benchmark import BenchmarkError

PAPER_ENVS = (
    *(f"{name}-v4" for name in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")),
    *("BipedalWalker-v3", "LunarLanderContinuous-v3"),
)
PANELS = {
    "Evaluation return": "eval/episodic_return",
    "Training return": "charts/episodic_return",
    "Value estimate": "losses/qf1_values",
    "Steps per second": "charts/SPS",
}


@dataclass
class Args:
    """Publish a report with a section for each environment, and print its address."""

    wandb_entity: str | None = None  # the wandb team or user; None is your default one
    wandb_project_name: str = "sd3-rl"  # the wandb project
    env_ids: tuple[str, ...] = PAPER_ENVS  # the environments
    group_by: tuple[str, ...] = ("algorithm", "exp_name", "operator")  # the settings that tell one curve from another
    title: str = "SD3 and its baselines"  # the report's title
    dry_run: bool = False  # write the report's definition to --out, and contact nobody
    out: Path = Path("report.json")  # the file for --dry-run


def build(args: Args, entity: str) -> Any:
    import wandb_workspaces.reports.v2 as wr

    blocks: list[Any] = [
        wr.P("Each curve is a mean over seeds, in a band of one standard error."),
        wr.TableOfContents(),
    ]
    for env_id in args.env_ids:
        groups = [f"config.{key}" for key in args.group_by]
        runs = wr.Runset(name=env_id, filters=f"Config('env_id') == {env_id!r}", groupby=groups)
        panels: list[Any] = [
            wr.LinePlot(
                title=title,
                x="global_step",
                y=[key],
                groupby_aggfunc="mean",
                groupby_rangefunc="stderr",
                max_runs_to_show=100,
                layout=wr.Layout(x=12 * (i % 2), y=8 * (i // 2), w=12, h=8),
            )
            for i, (title, key) in enumerate(PANELS.items())
        ]
        blocks += [wr.H1(env_id), wr.PanelGrid(runsets=[runs], panels=panels)]
    return wr.Report(project=args.wandb_project_name, entity=entity, title=args.title, blocks=blocks, width="fluid")


def main(args: Args) -> None:
    if not (args.env_ids and args.group_by):
        raise BenchmarkError("--env-ids and --group-by each need a value.")
    if args.dry_run:
        definition = build(args, args.wandb_entity or "ENTITY")._to_model()
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(definition.model_dump_json(by_alias=True, exclude_none=True, indent=2), encoding="utf-8")
        print(f"Wrote the report's definition to {args.out}.")
        return
    import wandb

    try:
        print(build(args, args.wandb_entity or wandb.Api().default_entity or "").save().url)
    except wandb.Error as error:
        raise BenchmarkError(f"Can't publish the report: {error}") from error
