"""The figures of `sd3-benchmark compare`."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fake_results import compare, fake_run, unrendered  # noqa: F401
from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.paper import published


@pytest.fixture
def figures(unrendered):  # noqa: F811
    return unrendered


def grid(envs=("Ant-v4", "Hopper-v4")):
    for env_id in envs:
        for algorithm, finals in {"sd3": (30, 40, 50), "td3": (10, 20, 30)}.items():
            for seed, final in enumerate(finals):
                fake_run(final, algorithm, seed, env_id=env_id)


def legend_of(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.get_texts()]


@pytest.mark.parametrize(("band", "top"), [("ci", 64.84), ("se", 45.77), ("sd", 50)])
def test_a_curve_is_the_mean_in_its_band(figures, band, top):
    grid()
    compare("--band", band)
    ant, hopper = figures["curves"].axes
    assert hopper.lines[1].get_xydata().tolist() == [[0, 0], [50, 20], [100, 40]]
    assert hopper.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(top, abs=0.01)
    assert ant.lines[1].get_color() == hopper.lines[1].get_color() != hopper.lines[0].get_color()


def test_curves_can_run_along_time(figures):
    fake_run(10)
    compare("--x-axis", "time")
    assert figures["curves"].axes[0].lines[0].get_xdata().tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("place", ["below", "above", "right"])
def test_one_legend_fits_the_figure_and_covers_no_panel(figures, place):
    grid()
    for beta in range(1, 5):
        fake_run(10, "sd2", beta=beta, exp_name="$x_$")
    compare("--size", 5.5, 2.5, "--legend", place, "--labels", "SD3=_ours", "TD3")
    figure = figures["curves"]
    figure.draw_without_rendering()  # as mathematics, $x_$ wouldn't parse
    assert figure.get_size_inches().tolist() == [5.5, 2.5]
    assert legend_of(figure)[:3] == ["_ours", "TD3", r"SD2 (\$x_\$, beta=1)"]
    box = figure.legends[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not any(box.overlaps(ax.get_tightbbox()) for ax in figure.axes)


def test_the_aggregates_are_drawn_in_their_intervals(figures):
    grid()
    compare()
    iqm, improvement = figures["aggregates"].axes
    marks = [lines.get_segments()[0][0, 0] for lines in iqm.collections]
    assert marks == pytest.approx([0.25, 0.75])
    assert all(bar.get_x() < mark < bar.get_x() + bar.get_width() for bar, mark in zip(iqm.patches, marks, strict=True))
    assert [label.get_text() for label in improvement.get_yticklabels()] == ["SD3 > TD3"]


def test_smoothing_is_centred_and_keeps_both_ends():
    curves = Curves("", "", "", [0], np.arange(0, 50, 10), np.array([[0.0, 3, 0, 6, 9]]))
    assert curves.smoothed(20).values.tolist() == [[0, 1, 3, 5, 9]]
    assert curves.smoothed(1000).values.tolist() == [[0, 1, 3.6, 5, 9]]


@pytest.mark.parametrize("flag", ["--smooth", "--paper"])
def test_a_short_run_doesnt_turn_flat(figures, flag):
    fake_run(1, steps=range(0, 2501, 500), total_timesteps=2500, eval_frequency=500)
    compare(flag)
    assert figures["curves"].axes[0].lines[0].get_ydata() == pytest.approx([0, 5, 10, 15, 20, 25])


@pytest.mark.parametrize(("flags", "points"), [(["--smooth"], 11), (["--smooth-width", 10_000], 3)])
def test_the_smoothing_width_follows_the_runs_length_unless_given(figures, flags, points):
    folder = fake_run(0, steps=range(0, 1_000_001, 5000), total_timesteps=1_000_000, eval_frequency=5000)
    table = folder / "eval.csv"
    table.write_text(table.read_text().replace("\n500000,1,1.0", "\n500000,1,3.0"))
    compare(*flags)
    smoothed = figures["curves"].axes[0].lines[0].get_ydata()
    assert smoothed[smoothed > 0] == pytest.approx([1 / points] * points)


def test_the_papers_curves_lie_behind_ours_and_its_smoothing_is_exact(figures):
    steps = range(0, 105_001, 5000)
    fake_run(1, env_id="paper_envs:Hopper-v2", steps=steps, total_timesteps=105_000, eval_frequency=5000)
    compare("--paper")
    (ax,) = figures["curves"].axes
    theirs, ours = ax.lines
    assert ax.get_title() == "Hopper-v2"
    assert figures["curves"].legends[0].get_title().get_text() == "Smoothed mean, n = 1"
    assert ours.get_ydata()[20] == pytest.approx(825)  # the mean of 600, 650, … 1050
    assert theirs.get_xydata().tolist() == [[0, 26], [25_000, 213], [50_000, 411], [75_000, 774], [100_000, 1181]]
    assert theirs.get_zorder() < ours.get_zorder()
    compare("--smooth-width", "paper")
    assert [line.get_ydata()[20] for line in figures["curves"].axes[0].lines] == pytest.approx([825])
    assert len(published("Swimmer-v5", "sac").steps) == 41
    assert published("MoveCar-v0", "sd3") is None


def test_the_same_command_writes_the_same_bytes():
    grid(["Hopper-v4"])
    compare()
    first = {path.name: path.read_bytes() for path in Path("figures").iterdir()}
    compare()
    assert {path.name: path.read_bytes() for path in Path("figures").iterdir()} == first
    assert first["aggregates.pdf"].startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
def test_the_tables_compile_without_a_package(figures):
    grid()
    fake_run(10, "[*a|b", exp_name="β ≤ é $x_$ 50% & #1 ~^{\\bad")
    compare("--solved", 40)
    tables = "\n\n".join(rf"\input{{{path}}}" for path in Path().glob("figures/*.tex"))
    Path("paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}")
    assert subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], stdin=subprocess.DEVNULL).returncode == 0
