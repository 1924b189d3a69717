"""`sd3-benchmark compare` on made-up run folders: what it averages, what it keeps apart, and what it names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fake_results import cells, compare, fake_run, table, unrendered, written_curves  # noqa: F401
from helpers import ROOT, benchmark
from sd3_benchmark.results.labels import Name, Setup, name_all
from sd3_extras.settings import shareable

pytestmark = pytest.mark.usefixtures("unrendered")


def two_by_two():
    for env_id, scale, beta in [("Hopper-v4", 1, 0.05), ("Ant-v4", 10, 0.001)]:
        for algorithm, finals in {"sd3": (30, 40, 50), "td3": (10, 20, 30)}.items():
            for seed, final in enumerate(finals):
                fake_run(scale * final, algorithm, seed, env_id=env_id, beta=beta, threads=seed)


def test_the_numbers(capsys):
    two_by_two()
    assert compare("--solved", 40) == [("TD3", 3, 200), ("SD3", 3, 400), ("TD3", 3, 20), ("SD3", 3, 40)]
    assert Path("figures/summary.md").read_text(encoding="utf-8") in capsys.readouterr().out
    hopper = {key: float(table("summary")[3][key]) for key in ("ci_high", "sd", "se", "solved_percent")}
    assert hopper == pytest.approx({"ci_high": 64.84, "sd": 10, "se": 5.77, "solved_percent": 66.67}, abs=0.01)
    assert [float(row["iqm"]) for row in table("iqm")] == pytest.approx([0.25, 0.75])
    (row,) = table("improvement")
    assert (row["algorithm"], row["over"], float(row["probability"])) == ("SD3", "TD3", pytest.approx(8.5 / 9))
    assert written_curves()[3].values[:, -1].tolist() == [30, 40, 50]
    assert compare("--last", 2)[3] == ("SD3", 3, 30)


@pytest.mark.parametrize(("band", "spread"), [("ci", "24.8"), ("se", "5.8"), ("sd", "10.0")])
def test_the_tables_are_environments_by_algorithms_with_the_best_in_bold(band, spread):
    two_by_two()
    compare("--band", band, "--solved", 40)
    assert "| Environment | Steps | n | TD3 | SD3 |" in cells()
    assert f"| Hopper-v4 | 100 | 3 | 20.0 ± {spread} | **40.0 ± {spread}** |" in cells()
    assert "| Hopper-v4 | 100 | 3 | 0 | **67** |" in cells()
    latex = rf"Hopper-v4 & 100 & 3 & $20.0 \pm {spread}$ & {{\boldmath$40.0 \pm {spread}$}} \\"
    assert latex in cells("summary.tex")


def test_a_table_shows_unequal_lengths_and_counts_and_then_names_no_winner():
    fake_run(10)
    fake_run(0.5, "td3", total_timesteps=50, steps=(0, 50))
    fake_run(0.5, "td3", seed=1, total_timesteps=50, steps=(0, 50))
    compare()
    assert "| Hopper-v4 | 0.2 ± 0.0 (at 50, n = 2) | 10.0 (at 100, n = 1) |" in cells()


def test_where_all_tie_none_is_bold():
    fake_run(10)
    fake_run(10.01, "td3")
    compare()
    assert "| Hopper-v4 | 100 | 1 | 10.0 | 10.0 |" in cells()


def test_lower_can_be_better():
    fake_run(10)
    fake_run(5, "td3")
    compare("--lower-is-better", "--solved", 6)
    assert "| Hopper-v4 | 100 | 1 | **5.0** | 10.0 |" in cells()
    assert [row["iqm"] for row in table("iqm")] == ["1", "0"]
    assert [row["solved_percent"] for row in table("summary")] == ["100", "0"]


def test_labels_and_their_order_can_be_chosen():
    fake_run(1, "td3")
    fake_run(2, "ddpg")
    fake_run(3)
    fake_run(4, beta=0.5)
    found = compare("--labels", "SD3 (beta=0.5)=SD3, β=0.5", "td3")
    assert found == [("SD3, β=0.5", 1, 4), ("TD3", 1, 1), ("DDPG", 1, 2), ("SD3 (beta=0.05)", 1, 3)]
    assert r"Environment & Steps & n & SD3, \ensuremath{\beta}=0.5 & TD3" in " ".join(cells("summary.tex"))
    with pytest.raises(SystemExit, match="two curves one name"):
        compare("--labels", "TD3=DDPG")


def test_our_returns_stand_beside_the_papers_by_its_own_measure():
    steps = range(0, 205_001, 5000)
    fake_run(1, env_id="paper_envs:Hopper-v2", steps=steps, total_timesteps=205_000, eval_frequency=5000)
    assert compare("--paper", "--last", 10) == [("SD3", 1, 1825)]  # the mean of 1600, 1650, … 2050
    assert "| Hopper-v2 | SD3 | 200000 | 1 | 1825 | 2587 |" in cells()


def test_one_seed_has_no_interval():
    fake_run(10)
    assert compare() == [("SD3", 1, 10)]
    assert "| Hopper-v4 | 100 | 1 | 10.0 |" in cells()


def test_an_unfinished_seed_is_named_and_left_out(capsys):
    fake_run(10)
    unfinished = fake_run(30, seed=1, steps=(0, 50))
    unstarted = fake_run(0, seed=2, steps=())
    assert compare() == [("SD3", 1, 10)]
    notes = capsys.readouterr().err
    assert f"{unfinished}: unfinished, at step 50 of 100" in notes
    assert f"{unstarted}: unfinished" in notes
    assert compare("--at-step", 50) == [("SD3", 2, 10)]


def test_an_extended_run_is_compared_at_the_steps_of_a_straight_one():
    fake_run(100, steps=(0, 50, 70, 100))
    assert compare("--last", 2) == [("SD3", 1, 75)]
    assert compare("--last", 2, "--at-step", 70) == [("SD3", 1, 60)]


def test_a_run_ends_at_its_total_timesteps_whatever_follows():
    fake_run(100, steps=(0, 50, 100, 150))
    assert compare() == [("SD3", 1, 100)]


def test_a_copy_may_evaluate_on_a_schedule_of_its_own():
    fake_run(100, steps=(0, 53, 100))
    assert compare("--last", 2) == [("SD3", 1, 76.5)]


def test_a_seed_counts_once(capsys):
    first = fake_run(10)
    shutil.copytree(first, "runs/copy")
    Path("runs/link").symlink_to(first.absolute())
    Path("runs/0/loop").symlink_to("..")
    assert compare(first) == [("SD3", 1, 10)]
    assert f"runs/copy repeats {first}" in capsys.readouterr().err
    other = fake_run(99)
    with pytest.raises(SystemExit, match=f"{first} and {other} are both seed 0"):
        compare()


def test_a_seed_counts_once_under_other_names_too(capsys):
    fake_run(10)
    fake_run(10, exp_name="sd3")
    fake_run(10, source="x = 1")
    assert compare("--pool", "script") == [("SD3", 1, 10)]
    fake_run(10, total_timesteps=70, steps=(0, 50, 70))
    assert compare("--pool", "script", "--at-step", 50) == [("SD3", 1, 5)]
    fake_run(30, beta=1)
    assert compare("--pool", "script", "beta", "total_timesteps") == [("SD3", 2, 20)]
    assert "runs/0 and runs/4 are both seed 0, and both count" in capsys.readouterr().err


def test_what_no_label_shows_gets_a_note(capsys):
    fake_run(10, batch_size=100)
    fake_run(10, "td3", batch_size=64)
    fake_run(10, "sac", batch_size=256)
    fake_run(10, seed=1, batch_size=100, total_timesteps=50, steps=(0, 50))
    compare("--pool", "total-timesteps")
    notes = capsys.readouterr().err
    assert "batch_size is 100 for SD3, 64 for TD3." in notes
    assert "SD3 on Hopper-v4 is cut to step 50" in notes


@pytest.mark.parametrize(
    ("change", "pool", "labels"),
    [
        ({"beta": 0.5}, "beta", ["SD3 (beta=0.05)", "SD3 (beta=0.5)"]),
        ({"env_id": "Hopper-v5"}, "env_version", ["SD3", "SD3"]),
        ({"env_id": "mine:Hopper-v4"}, "env_version", ["SD3", "SD3"]),
        ({"env_kwargs": {"g": 9}}, "env_kwargs", ["SD3", "SD3"]),
        ({"exp_name": "new"}, "exp-name", ["SD3", "SD3 (new)"]),
        ({"total_timesteps": 50, "steps": (0, 50)}, None, ["SD3 (total_timesteps=50)", "SD3 (total_timesteps=100)"]),
        ({"algorithm": "td3", "gamma": 0.9}, None, ["TD3 (gamma=0.9)", "SD3 (gamma=0.99)"]),
        ({"algorithm": "sd2", "operator": "logsumexp"}, None, ["SD3", "Deterministic SAC"]),
    ],
)
def test_runs_that_differ_stay_apart_unless_pooled(change, pool, labels):
    fake_run(10)
    fake_run(30, seed=1, **change)
    assert [row[:2] for row in compare()] == [(label, 1) for label in labels]
    if pool:
        assert compare("--pool", pool) == [("SD3", 2, 20)]


def test_only_other_code_is_another_script():
    fake_run(10, source="x = 1")
    folder = fake_run(30, seed=1, source='"""A docstring."""\r\nx = 1  # and a comment\r\n')
    (folder / "plot.py").write_text("import matplotlib")
    assert compare() == [("SD3", 2, 20)]
    fake_run(50, seed=2, source="x = 2")
    assert sorted(n for label, n, _ in compare() if label.startswith("SD3 (script=")) == [1, 2]
    assert compare("--pool", "script") == [("SD3", 3, 30)]


def test_our_releases_are_one_script():
    shutil.unpack_archive(ROOT / "tests/format-1.zip", "old")
    fake_run(10, source=next(Path("old").rglob("sd3_continuous.py")).read_text(encoding="utf-8"))
    fake_run(30, seed=1, source=(ROOT / "sd3_continuous.py").read_text(encoding="utf-8"))
    assert compare() == [("SD3", 2, 20)]


def test_names_need_only_settings_and_code():
    config = {"algorithm": "sd3", "env_id": "paper_envs:Ant-v2", "seed": 0, "beta": 1}
    setups = [Setup(config, ["a"]), Setup(config | {"seed": 1}, ["a"]), Setup(config | {"beta": 2}, ["b"])]
    first = Name("Ant-v2", "SD3 (beta=1, script=a)", "sd3")
    assert name_all(setups) == [first, first, Name("Ant-v2", "SD3 (beta=2, script=b)", "sd3")]


def test_aggregates_leave_out_what_cant_be_compared(capsys):
    fake_run(10)
    fake_run(5, "td3")
    fake_run(10, env_id="Ant-v4")
    fake_run(10, "sac", env_id="Ant-v4")
    fake_run(10, env_id="Swimmer-v4")
    fake_run(99, "td3", env_id="Swimmer-v4", total_timesteps=50, steps=(0, 50))
    compare()
    notes = capsys.readouterr().err
    assert "SAC, which some environments lack" in notes
    assert "Ant-v4, which lacks TD3" in notes
    assert "Swimmer-v4, whose runs differ in length" in notes
    assert [(row["environments"], row["iqm"]) for row in table("iqm")] == [("1", "0"), ("1", "1")]


def test_users_text_stays_text():
    names = ["=1+1", "a|b", "$x_$", "<b>50%\n& \\bad"]
    for i, name in enumerate(names):
        fake_run(10, folder=f"runs/é {i}", exp_name=name)
    fake_run(10, "=cmd")
    fake_run(10, "[mine]")
    assert {row[0] for row in compare()} == {*(f"SD3 ({name})" for name in names), "=cmd", "[mine]"}
    assert ",'=cmd," in Path("figures/summary.csv").read_text()
    for text in (r"a\|b", r"\$x\_\$", r"\<b\>50% \& \\bad"):
        assert text in " ".join(cells())
    for text in (r"a{\textbar}b", r"\$x\_\$", r"50\% \& {\textbackslash}bad", "{[}mine]"):
        assert text in " ".join(cells("iqm.tex"))


def test_secrets_reach_no_file_and_still_keep_runs_apart(capsys):
    for token, final in [("hunter2", 10), ("swordfish", 30)]:
        fake_run(final, env_kwargs={"api_token": token, "observation_key": "pos"})
        fake_run(final, "td3", env_id="Ant-v4", hf_token=token)
    assert [row[:2] for row in compare()] == [("TD3 (hf_token=***) #1", 1), ("TD3 (hf_token=***) #2", 1)] + [
        ("SD3", 1)
    ] * 2
    assert table("summary")[3]["env"] == 'Hopper-v4 {"api_token": "***", "observation_key": "pos"} #2'
    shown = str(capsys.readouterr()) + str({path.name: path.read_bytes() for path in Path("figures").iterdir()})
    assert "hunter2" not in shown
    assert "swordfish" not in shown


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        (
            {"a": [{"APIKey": "x", "HFToken": "x", "openai_key": 7}]},
            {"a": [dict.fromkeys(["APIKey", "HFToken", "openai_key"], "***")]},
        ),
        ({"url": "https://me:x@host/a?token=x&level=2"}, {"url": "https://***@host/a?token=***&level=2"}),
        ({"obs_keys": ["a"], "goal_key": "g", "max_tokens": 5, "keyframe": 1, "use_auth": False, "token": None}, None),
    ],
)
def test_what_counts_as_secret(settings, shown):
    assert shareable(settings) == (shown or settings)


def test_leftovers_go_only_if_compare_wrote_them(capsys):
    two_by_two()
    compare()
    theirs = [Path("figures", name) for name in ("curves-1M-final.pdf", "curves-2-Hopper-v4.png", "iqm.csv")]
    for path in theirs:
        path.write_text("mine")
    benchmark("compare", "runs/0")
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert "iqm.csv isn't part of this comparison" in capsys.readouterr().err
    ours = {"curves.png", "curves.pdf", "evaluations.csv", "summary.csv", "summary.md", "summary.tex"}
    assert {path.name for path in Path("figures").glob("[!.]*") if path not in theirs} == ours


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no run folder in nowhere"),
        (["--last", 9], "--last"),
        (["--pool", "bta"], "Can't pool bta"),
        (["--at-step", 7], "No run is left"),
        (["--labels", "TD3"], "none of the labels, which are SD3"),
        (["--size", 600, 400], "inches"),
        (["--smooth-width", 0], "1 or more"),
        (["--paper", "--metric", "charts/SPS"], "Drop --paper"),
    ],
)
def test_bad_requests(arguments, message):
    fake_run(10)
    with pytest.raises(SystemExit, match=message):
        compare(*arguments)
    assert not Path("figures").exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("eval.csv", lambda text: text.removesuffix("1.0,9\n")),
        ("eval.csv", lambda text: text.removesuffix("100,1,11.0,9\n")),
        ("eval.csv", lambda text: text.replace("50,1,6.0,9\n", "")),
        ("eval.csv", lambda text: text + "100,1,99,9\n"),
        ("eval.csv", lambda text: text.replace("11.0", "nan")),
        ("eval.csv", lambda text: text.replace("11.0", "ten")),
        ("eval.csv", lambda text: text.replace("11.0", "")),
        ("eval.csv", lambda text: text.replace("11.0", "1\0\0\0")),
        ("eval.csv", lambda text: text.replace(",", ";")),
        ("eval.csv", lambda text: ""),
        ("config.json", lambda text: text[:30]),
        ("config.json", lambda text: text.replace('"seed": 0', '"seed": null')),
        ("timing.csv", lambda text: text.removesuffix("100,3600\n")),
    ],
)
def test_a_damaged_file_is_named(name, damage):
    path = fake_run(10) / name
    path.write_text(damage(path.read_text()))
    with pytest.raises(SystemExit, match=f"runs/0/{name} is damaged"):
        compare("--x-axis", "time")


def test_a_table_that_was_saved_on_windows_reads_the_same():
    path = fake_run(10) / "eval.csv"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert compare() == [("SD3", 1, 10)]


def test_a_later_format_is_named():
    fake_run(10, format_version=2)
    with pytest.raises(SystemExit, match="runs/0 has format version 2"):
        compare()


def test_a_nested_run_counts_and_one_without_its_config_is_named(capsys):
    fake_run(10)
    fake_run(30, seed=1, folder="runs/0/more/1")
    (fake_run(99, seed=2) / "config.json").unlink()
    assert compare() == [("SD3", 2, 20)]
    assert "Left out runs/1: it has a run's tables, but not its config.json" in capsys.readouterr().err


def test_a_closed_pipe_stops_nothing():
    fake_run(10)
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([sys.executable, "-m", "sd3_benchmark", "compare", "runs"], stdout=writer, stderr=writer, check=True)
    os.close(writer)
    assert Path("figures/curves.png").read_bytes().startswith(b"\x89PNG")


def test_help_works_under_cp1252():
    command = [sys.executable, "-m", "sd3_benchmark", "landscape", "--help"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"--directions" in shown
