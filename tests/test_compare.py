"""`sd3-benchmark compare`, on made-up run folders with known returns."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from helpers import benchmark
from sd3_benchmark.results import plots
from sd3_benchmark.results.curves import Curves, published
from sd3_benchmark.results.tables import read_csv


def fake_run(final, algorithm="sd3", seed=0, folder=None, source="#", steps=(0, 50, 100), **settings):
    """Its two episodes lie 1 either side of a line that rises from 0 to `final` at step 100."""
    folder = Path(folder or f"runs/{len(list(Path().glob('runs/*')))}")
    folder.mkdir(parents=True)
    config = {"format_version": 1, "algorithm": algorithm, "env_id": "Hopper-v4", "seed": seed, "total_timesteps": 100}
    config |= {"exp_name": f"{algorithm}_continuous", "beta": 0.05, "gamma": 0.99, "run_id": str(folder)}
    (folder / "config.json").write_text(json.dumps(config | settings))
    rows = [f"{step},{i},{final * step / 100 + offset},9\n" for step in steps for i, offset in enumerate((-1, 1))]
    (folder / "eval.csv").write_text("step,episode,return,length\n" + "".join(rows))
    (folder / "timing.csv").write_text("step,seconds\n" + "".join(f"{step},{36 * step}\n" for step in steps))
    (folder / f"{algorithm}_continuous.py").write_text(source)
    return folder


@pytest.fixture(autouse=True)
def figures():
    """The figures by name, unrendered."""
    drawn = {}
    with patch.object(plots, "save", lambda figure, _, name: drawn.update({name: figure})):
        yield drawn


def compare(*arguments):
    benchmark("compare", "runs", *arguments)
    return [(row["algorithm"], int(row["n"]), float(row["mean"])) for row in read_csv(Path("figures/summary.csv"))]


def test_tables_and_curves(figures, capsys):
    for env_id, scale, beta in [("Hopper-v4", 1, 0.05), ("Ant-v4", 10, 0.001)]:
        for algorithm, finals in {"sd3": (30, 40, 50), "td3": (10, 20, 30)}.items():
            for seed, final in enumerate(finals):
                fake_run(scale * final, algorithm, seed, env_id=env_id, beta=beta, threads=seed)
    assert compare("--solved", 40) == [("TD3", 3, 200), ("SD3", 3, 400), ("TD3", 3, 20), ("SD3", 3, 40)]
    line = "| Hopper-v4 | SD3 | 100 | 3 | 40.0 | 10.0 | 66.7 | 15.2 to 64.8 |"
    assert line in capsys.readouterr().out and line in Path("figures/summary.md").read_text()
    assert (
        "Hopper-v4 & SD3 & 100 & 3 & 40.0 & 10.0 & 66.7 & 15.2 to 64.8 \\\\" in Path("figures/summary.tex").read_text()
    )
    assert [float(row["iqm"]) for row in read_csv(Path("figures/iqm.csv"))] == pytest.approx([0.25, 0.75])
    (row,) = read_csv(Path("figures/improvement.csv"))
    assert (row["algorithm"], row["over"], float(row["probability"])) == ("SD3", "TD3", pytest.approx(8.5 / 9))

    ant, hopper = figures["curves"].axes
    assert hopper.lines[1].get_xydata().tolist() == [[0, 0], [50, 20], [100, 40]]
    assert hopper.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(64.84, abs=0.01)
    assert ant.lines[1].get_color() == hopper.lines[1].get_color() != hopper.lines[0].get_color()
    assert Curves.from_rows(read_csv(Path("figures/evaluations.csv")))[3].returns[:, -1].tolist() == [30, 40, 50]

    first = {path: path.read_bytes() for path in Path("figures").iterdir()}
    compare("--solved", 40)
    assert {path: path.read_bytes() for path in Path("figures").iterdir()} == first
    assert compare("--last", 2, "--x-axis", "time")[3] == ("SD3", 3, 30)
    assert figures["curves"].axes[0].lines[0].get_xdata().tolist() == [0, 0.5, 1]


def test_the_papers_overlay_and_smoothing(figures):
    fake_run(1, steps=range(0, 110_001, 5000), total_timesteps=110_000)
    compare("--paper")
    ours, paper = figures["curves"].axes[0].lines
    assert ours.get_ydata()[20] == pytest.approx(825)  # the mean of 600, 650, … 1050
    assert paper.get_xydata().tolist() == [[100_000, 1181]]
    assert len(published("Swimmer-v5", "sac")) == 10 and published("MoveCar-v0", "sd3") == {}


def test_a_users_files_beside_the_figures_stay():
    fake_run(10)
    Path("figures").mkdir()
    theirs = [Path("figures/curves-1M-final.pdf"), Path("figures/curves-2-Hopper-v4.png")]
    for path in theirs:
        path.write_text("mine")
    compare()
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


def test_one_seed_has_no_interval():
    fake_run(10)
    assert compare() == [("SD3", 1, 10)]
    assert "| 1 | 10.0 |  |  |" in Path("figures/summary.md").read_text()


def test_an_unfinished_seed_is_named_and_left_out(capsys):
    fake_run(10)
    unfinished, unstarted = fake_run(30, seed=1, steps=(0, 50)), fake_run(0, seed=2, steps=())
    assert compare() == [("SD3", 1, 10)]
    notes = capsys.readouterr().err
    assert f"{unfinished}: unfinished, at step 50 of 100" in notes and f"{unstarted}: unfinished" in notes
    assert compare("--at-step", 50) == [("SD3", 2, 10)]


def test_a_seed_counts_once(capsys):
    first = fake_run(10)
    shutil.copytree(first, "runs/copy")
    assert compare(first) == [("SD3", 1, 10)]
    assert f"runs/copy repeats {first}" in capsys.readouterr().err
    other = fake_run(99)
    with pytest.raises(SystemExit, match=f"{first} and {other} are both seed 0"):
        compare()


def test_a_seed_counts_once_under_other_names_too(capsys):
    fake_run(10), fake_run(10, exp_name="sd3"), fake_run(10, source="# a comment")
    assert compare("--pool", "script") == [("SD3", 1, 10)]
    fake_run(10, total_timesteps=70, steps=(0, 50, 70))
    assert compare("--pool", "script", "--at-step", 50) == [("SD3", 1, 5)]
    fake_run(30, beta=1)
    assert compare("--pool", "script", "beta", "total_timesteps") == [("SD3", 2, 20)]
    assert "runs/0 and runs/4 are both seed 0, and both count" in capsys.readouterr().err


def test_what_no_label_shows_gets_a_note(capsys):
    fake_run(10, batch_size=100), fake_run(10, "td3", batch_size=64), fake_run(10, "sac", batch_size=256)
    fake_run(10, seed=1, batch_size=100, total_timesteps=50, steps=(0, 50))
    compare("--pool", "total-timesteps")
    notes = capsys.readouterr().err
    assert "batch_size is 100 for SD3, 64 for TD3." in notes and "SD3 on Hopper-v4 is cut to step 50" in notes


@pytest.mark.parametrize(
    ("change", "pool", "labels"),
    [
        ({"beta": 0.5}, "beta", ["SD3 (beta=0.05)", "SD3 (beta=0.5)"]),
        ({"env_id": "Hopper-v5"}, "env_version", ["SD3", "SD3"]),
        ({"env_kwargs": {"g": 9}}, "env_kwargs", ["SD3", "SD3"]),
        ({"exp_name": "new"}, "exp-name", ["SD3", "SD3 (new)"]),
        ({"source": "# edited"}, "script", None),
        ({"total_timesteps": 50, "steps": (0, 50)}, None, ["SD3 (total_timesteps=50)", "SD3 (total_timesteps=100)"]),
        ({"algorithm": "td3", "gamma": 0.9}, None, ["TD3 (gamma=0.9)", "SD3 (gamma=0.99)"]),
        ({"algorithm": "sd2", "operator": "logsumexp"}, None, ["SD3", "Deterministic SAC"]),
    ],
)
def test_runs_that_differ_stay_apart_unless_pooled(change, pool, labels):
    fake_run(10)
    fake_run(30, seed=1, **change)
    found, counts, _ = zip(*compare(), strict=True)
    assert counts == (1, 1)
    assert list(found) == labels if labels else all("(script=" in label for label in found) and len(set(found)) == 2
    if pool:
        assert compare("--pool", pool) == [("SD3", 2, 20)]


def test_aggregates_leave_out_what_cant_be_compared(capsys):
    fake_run(10), fake_run(5, "td3")
    fake_run(10, env_id="Ant-v4"), fake_run(10, "sac", env_id="Ant-v4")
    fake_run(10, env_id="Swimmer-v4"), fake_run(99, "td3", env_id="Swimmer-v4", total_timesteps=50, steps=(0, 50))
    compare()
    notes = capsys.readouterr().err
    assert "SAC, which some environments lack" in notes
    assert "Ant-v4, which lacks TD3" in notes and "Swimmer-v4, whose runs differ in length" in notes
    assert [(row["environments"], row["iqm"]) for row in read_csv(Path("figures/iqm.csv"))] == [("1", "0"), ("1", "1")]


def test_users_text_stays_text(figures):
    for i, name in enumerate(["=1+1", "a|b", "$x_$", "<b>50%\n& \\bad"]):
        fake_run(10, folder=f"runs/é {i}", exp_name=name)
    fake_run(10, "=cmd"), fake_run(10, "_mine")
    assert {row[0] for row in compare()} == {
        "SD3 (=1+1)",
        "SD3 (a|b)",
        "SD3 ($x_$)",
        "SD3 (<b>50%\n& \\bad)",
        "=cmd",
        "_mine",
    }
    assert ",'=cmd," in Path("figures/summary.csv").read_text()
    markdown, latex = Path("figures/summary.md").read_text(), Path("figures/summary.tex").read_text()
    assert all(text in markdown for text in (r"a\|b", r"\$x\_\$", r"\<b\>50% \& \\bad"))
    assert all(text in latex for text in (r"a\textbar{}b", r"\$x\_\$", r"50\% \& \textbackslash{}bad"))
    figures["curves"].savefig("curves.png")  # as mathematics, $x_$ wouldn't parse
    legend = [text.get_text() for text in figures["curves"].axes[0].get_legend().get_texts()]
    assert r"SD3 (\$x_\$), n = 1" in legend and "_mine, n = 1" in legend


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no run folder in nowhere"),
        (["--last", 9], "--last"),
        (["--pool", "bta"], "Can't pool bta"),
        (["--at-step", 7], "No run is left"),
    ],
)
def test_bad_requests(arguments, message):
    fake_run(10)
    with pytest.raises(SystemExit, match=message):
        compare(*arguments)
    assert not Path("figures").exists()


def test_damaged_and_future_folders_are_named():
    (fake_run(10) / "eval.csv").write_text("step,episode,return,length\n100,0,ten,9\n")
    with pytest.raises(SystemExit, match="runs/0/eval.csv is damaged"):
        compare()
    fake_run(10, format_version=2)
    with pytest.raises(SystemExit, match="runs/1 has format version 2"):
        compare()
