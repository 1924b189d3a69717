"""Lay out a wandb report: the tables, and then each environment's curves."""

from collections.abc import Iterator
from typing import Any

import wandb_workspaces.reports.v2 as wr
from matplotlib.colors import to_hex
from wandb_workspaces.reports.v2.internal import UnknownPanel

from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.display.figures import styles_of
from sd3_benchmark.results.display.tables import Table
from sd3_benchmark.results.groups import Group
from sd3_benchmark.results.sources.result import EVALUATION, TRAINING
from sd3_extras.tracking.history import STEP

PANELS = {
    "Evaluation return": EVALUATION,
    "Training return": TRAINING,
    "Value estimate": "losses/qf1_values",
    "Steps per second": "charts/SPS",
}
MOST_RUNS = 1000  # in one panel; wandb's own default would average the newest 100 alone
GROUPED_BY = "algorithm"  # it is the same throughout a run set, which so becomes one curve


class LinePlotOfAllRuns(wr.LinePlot):
    """wandb-workspaces has `groupRunsLimit` only in the first version of its reports."""

    def _to_model(self) -> Any:
        panel = super()._to_model().model_dump(by_alias=True, exclude_none=True)
        panel["config"]["groupRunsLimit"] = MOST_RUNS
        return UnknownPanel(**panel)  # the one kind of panel that keeps every field


def legend(group: Group) -> str:
    return f"{group.name.label}, n = {len(group.results)}"


def run_set(group: Group) -> wr.Runset:
    ids = [result.setup.config["run_id"] for result in group.results]
    return wr.Runset(name=legend(group), filters=f"Metric('ID') in {ids!r}", groupby=[f"config.{GROUPED_BY}"])


def curve_of(group: Group) -> wr.RunsetGroup:
    value = group.results[0].setup.config[GROUPED_BY]
    return wr.RunsetGroup(legend(group), (wr.RunsetGroupKey(wr.Config(GROUPED_BY), value),))


def panel_grid(groups: list[Group], colours: dict[str, str]) -> wr.PanelGrid:
    panels: list[Any] = [
        LinePlotOfAllRuns(
            title=title,
            x=STEP,
            y=[tag],
            groupby_aggfunc="mean",
            groupby_rangefunc="stderr",
            max_runs_to_show=MOST_RUNS,
            legend_template="${runsetName}",
            layout=wr.Layout(x=12 * (i % 2), y=8 * (i // 2), w=12, h=8),
        )
        for i, (title, tag) in enumerate(PANELS.items())
    ]
    by_curve: dict[Any, Any] = {curve_of(group): colours[group.name.label] for group in groups}
    return wr.PanelGrid(runsets=[run_set(group) for group in groups], panels=panels, custom_run_colors=by_curve)


def panelfuls(groups: list[Group]) -> Iterator[list[Group]]:
    together: list[Group] = []
    for group in groups:
        if together and sum(len(one.results) for one in [*together, group]) > MOST_RUNS:
            yield together
            together = []
        together.append(group)
    yield together


def blocks_of(groups: list[Group], curves: list[Curves], tables: list[Table]) -> list[Any]:
    colours = {label: to_hex(style["color"]) for label, style in styles_of(curves).items()}
    blocks: list[Any] = [wr.H1("Summary"), *(wr.MarkdownBlock(table.markdown()) for table in tables)]
    blocks += [
        wr.P("Each curve is a mean over n finished seeds, in a band of one standard error."),
        wr.TableOfContents(),
    ]
    for env in sorted({group.name.env for group in groups}):
        blocks.append(wr.H1(env))
        here = [group for group in groups if group.name.env == env]
        blocks += [panel_grid(together, colours) for together in panelfuls(here)]
    return blocks
