"""`sd3-benchmark run`, the experiments' shell scripts, and `sd3-benchmark speed`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from helpers import ROOT, TINY, assert_same_run, benchmark, contents, execute, flags, spawn, train
from sd3_benchmark.results.tables import read_csv

SHORT = flags(**TINY, total_timesteps=60)
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
# Stands in for a training script, and records when and where it ran.
PROBE = """
import json, os, sys, time
start = time.time()
time.sleep(0.5)
seen = [start, time.time(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]]
json.dump(seen, open(f"seed{sys.argv[sys.argv.index('--seed') + 1]}.json", "w"))
"""


def test_dry_run_prints_the_grid_as_commands(capsys):
    grid = ["--algorithms", "sd2", "sd3", "--env-ids", "A-v0", "m:ns/B-v0", "--seeds", 1, 2, "--sweep", "beta", 0.1, 1]
    benchmark("run", *grid, "--out", "é x", "--dry-run", "--", "--exp-name", "$(a); b", "--hidden-sizes", 3, 4)
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({command[7] for command in commands}) == 16 and not list(Path().iterdir())
    folder = str(Path("é x/m_ns_B-v0__sd3__beta_1__seed2").absolute())
    assert commands[-1][1:8] == [
        str(ROOT / "sd3_continuous.py"),
        "--env-id",
        "m:ns/B-v0",
        "--seed",
        "2",
        "--run-dir",
        folder,
    ]
    assert commands[-1][8:] == ["--beta", "1", "--exp-name", "$(a); b", "--hidden-sizes", "3", "4"]


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        (["importance_sampling", "True", "false"], [["--importance-sampling"], ["--no-importance-sampling"]]),
        (["env-kwargs", '{"g": 9}'], [["--env-kwargs", '{"g": 9}']]),
        (["hidden-sizes", "64", "64 64"], [["--hidden-sizes", "64"], ["--hidden-sizes", "64", "64"]]),
    ],
)
def test_every_kind_of_flag_can_be_swept(sweep, expected, capsys):
    benchmark("run", "--dry-run", "--sweep", *sweep)
    assert [shlex.split(line)[8:] for line in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algorithms", "sd4"], "neither a script"),
        (["--seeds", 1, 1], "would share"),
        (["--seeds"], "need a value"),
        (["--sweep", "beta"], "flag and values"),
        (["--sweep", "beta", 1, "--", "--beta", 2], "both swept and fixed"),
        (["--", "--run-dir", "x"], "Use --out"),
        (["--", "--seed=3"], "Use --seeds"),
        (["--workers", 0], "--workers"),
        (["--gpus", 1], "Add --slurm"),
    ],
)
def test_bad_grids_are_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        benchmark("run", *arguments)
    assert not list(Path().iterdir())


def test_workers_are_capped_and_spread_over_the_gpus(monkeypatch):
    Path("probe.py").write_text(PROBE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with patch("torch.cuda.device_count", return_value=2):
        benchmark("run", "--algorithms", "probe.py", "--seeds", *range(5), "--workers", 2)
    jobs = [json.loads(path.read_text()) for path in Path().glob("seed*.json")]
    assert len(jobs) == 5 and {job[3] for job in jobs} == {"1"}
    overlaps = [sorted(other[2] for other in jobs if other[0] <= job[0] < other[1]) for job in jobs]
    assert max(overlaps, key=len) == ["3", "5"]


def test_a_failure_spares_the_other_jobs_and_a_second_sweep_skips_them(capsys):
    sweep = [
        "run",
        "--algorithms",
        "td3",
        "--env-ids",
        "Nope-v0",
        "MoveCar-v0",
        "--out",
        "é x",
        "--workers",
        1,
        "--",
        *SHORT,
    ]
    with pytest.raises(SystemExit, match="1 of 2 runs failed:\n  Nope-v0__td3__seed0: see ") as failure:
        benchmark(*sweep)
    assert "Can't make Nope-v0" in Path(str(failure.value).split("see ")[1]).read_text()
    before = contents("é x")
    sweep.remove("Nope-v0")
    benchmark(*sweep)
    assert "skipped 1 that are finished" in capsys.readouterr().out and contents("é x") == before
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):  # other settings never pass for finished
        benchmark(*sweep, "--gamma", 0.5)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_every_job_and_the_sweep_resumes(stop):
    settings = {"total_timesteps": 1000, "checkpoint_minutes": 0}
    sweep = ["run", "--algorithms", "td3", "--env-ids", "MoveCar-v0", "--", *flags(**TINY | settings)]
    process = spawn([sys.executable, "-m", "sd3_benchmark", *sweep])
    folder = Path("runs/MoveCar-v0__td3__seed0")
    while not (folder / "model.pt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    jobs = psutil.Process(process.pid).children()
    process.send_signal(stop)
    assert "The same command resumes" in process.communicate()[0] and process.returncode == 130
    assert jobs and not any(job.is_running() for job in jobs)
    if stop == signal.SIGINT:
        benchmark(*sweep)
        assert re.search("from step [1-9]", Path(f"runs/logs/{folder.name}.log").read_text())
        assert_same_run(folder, train("td3", env_id="MoveCar-v0", **settings))


EXPERIMENTS = {"main": 160, "sd2": 80, "td3k": 80, "beta": 30, "movecar": 500, "bias": 25, "landscape": 5}


@pytest.mark.parametrize(("name", "count"), EXPERIMENTS.items())
def test_each_experiment_plans_its_runs_and_passes_flags_on(name, count):
    output, code = execute(
        [ROOT / f"benchmark/{name}.sh", "--dry-run", "--out", "a b", "--", "--total-timesteps", "7"], PATH=PATH
    )
    assert code == 0 and len(set(output.splitlines())) == count
    assert all("/a b/" in line and line.endswith("--total-timesteps 7") for line in output.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_runs_to_its_figures(name):
    short = ["--seeds", "0", "--env-ids", "Hopper-v4", "--", *SHORT]
    subprocess.run([ROOT / f"benchmark/{name}.sh", *short], env=os.environ | {"PATH": PATH}, check=True)
    assert len(list(Path("figures", name).rglob("*.png"))) == (3 if name == "landscape" else 1)
    benchmark("compare", f"runs/{name}")
    assert len(read_csv(Path("figures/summary.csv"))) == len(list(Path("runs").rglob("eval.csv"))) > 1


def test_speed_times_ours_beside_the_plain_transcription(capfd):
    benchmark("speed", "--env-ids", "MoveCar-v0", "--rounds", 1, "--seconds", 0.1, "--", *flags(**TINY))
    ours, plain = (line.strip("| ").split(" | ") for line in capfd.readouterr().out.splitlines()[2:])
    assert ours[:4] == ["sd3", "MoveCar-v0", "cpu", "ours"] and plain[3] == "plain"
    assert float(plain[5].split("×")[0]) == pytest.approx(float(ours[4]) / float(plain[4]), abs=0.02)
    assert not list(Path().iterdir()) and not psutil.Process().children()[1:]  # one is multiprocessing's own
