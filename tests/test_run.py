"""`sd3-benchmark run` and `sd3-benchmark speed`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from fake_results import fake_run
from helpers import ROOT, TINY, assert_same_run, benchmark, contents, flags, spawn, train
from sd3_benchmark.results.display.tables import read_csv

SHORT = flags(**TINY, total_timesteps=60)
# Stands in for a training script, and records when and where it ran.
PROBE = """
import json, os, sys, time
start = time.time()
time.sleep(0.5)
seen = [start, time.time(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]]
json.dump(seen, open(f"seed{sys.argv[sys.argv.index('--seed') + 1]}.json", "w"))
"""


# Stands in for a training script, and leaves a finished run, or with CRASH one that has no result.
QUICK = """
import json, pathlib, shutil, sys
RETURN = 1
CRASH = False
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
folder = pathlib.Path(given["--run-dir"])
folder.mkdir(parents=True, exist_ok=True)
config = {"format_version": 1, "algorithm": "quick", "env_id": "A-v0", "total_timesteps": 9}
(folder / "config.json").write_text(json.dumps(config | {"seed": int(given["--seed"])}))
shutil.copy(__file__, folder)
assert not CRASH
(folder / "eval.csv").write_text(f"step,episode,return,length\\n9,0,{RETURN},9\\n")
"""


def planned(capsys, *arguments):
    """Each job's flags, after those that every job has, by its folder's name."""
    benchmark("run", "--dry-run", *arguments)
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    return {Path(command[7]).name: " ".join(command[8:]) for command in commands}


def run_quick(source):
    """The return in each run folder, after a sweep of this script."""
    Path("quick.py").write_text(source)
    benchmark("run", "--algorithms", "quick.py", "--env-ids", "A-v0")
    return {path.parent.name: read_csv(path)[0]["return"] for path in Path().glob("runs/*/eval.csv")}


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


def test_sweeps_multiply_and_a_flag_goes_to_the_algorithms_that_have_it(capsys):
    sweeps = ["--sweep", "tau", 0.1, 0.2, "--sweep", "beta", 1, 2]
    assert planned(capsys, "--algorithms", "sd3", "sac", *sweeps, "--noise_clip=1", "--no-autotune", "--no-cuda") == {
        "Hopper-v4__sd3__beta_1__tau_0.1__seed0": "--beta 1 --tau 0.1 --noise_clip=1 --no-cuda",
        "Hopper-v4__sd3__beta_1__tau_0.2__seed0": "--beta 1 --tau 0.2 --noise_clip=1 --no-cuda",
        "Hopper-v4__sd3__beta_2__tau_0.1__seed0": "--beta 2 --tau 0.1 --noise_clip=1 --no-cuda",
        "Hopper-v4__sd3__beta_2__tau_0.2__seed0": "--beta 2 --tau 0.2 --noise_clip=1 --no-cuda",
        "Hopper-v4__sac__tau_0.1__seed0": "--tau 0.1 --no-autotune --no-cuda",
        "Hopper-v4__sac__tau_0.2__seed0": "--tau 0.2 --no-autotune --no-cuda",
    }


def test_a_script_whose_flags_come_from_elsewhere_gets_them_all(capsys):
    Path("mine.py").write_text("import other\nclass Args(other.Args):\n    mine: int = 0")
    jobs = planned(capsys, "--algorithms", "mine.py", "td3", "--theirs", 1)
    assert list(jobs.values()) == ["--theirs 1", ""]


def test_a_swept_secret_reaches_the_script_but_no_folders_name(capsys):
    values = ['{"token": "hunter2"}', '{"token": "swordfish"}', json.dumps({"maze": "#" * 300})]
    jobs = planned(capsys, "--sweep", "env-kwargs", *values)
    assert list(jobs.values()) == [f"--env-kwargs {value}" for value in values]
    assert not re.search("hunter2|swordfish", " ".join(jobs))
    assert max(map(len, jobs)) < 150


def test_new_code_trains_in_a_new_folder_and_the_old_results_stay(capsys):
    old = {"A-v0__quick__seed0": "1"}
    both = old | {"A-v0__quick__seed0__code2": "2"}
    edited = QUICK.replace("RETURN = 1", "RETURN = 2")
    assert run_quick(QUICK) == old
    Path("runs/A-v0__quick__seed0/plot.py").write_text("import matplotlib")
    for source, results, trained in [(QUICK + "# hm", old, 0), (edited, both, 1), (edited, both, 0), (QUICK, both, 0)]:
        capsys.readouterr()
        assert run_quick(source) == results
        assert capsys.readouterr().out.startswith(f"{trained} runs to train")


def test_a_folder_without_a_result_goes_to_the_mended_code():
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        run_quick(QUICK.replace("CRASH = False", "CRASH = True"))
    assert run_quick(QUICK) == {"A-v0__quick__seed0": "1"}


def test_an_upgrade_retrains_nothing(capsys):
    shutil.unpack_archive(ROOT / "tests/format-1.zip", "old")
    source = next(Path("old").rglob("td3_continuous.py")).read_text(encoding="utf-8")
    folder = fake_run(1, "td3", folder="runs/Hopper-v4__td3__seed0", source=source).absolute()
    command = f"/old/python /old/td3_continuous.py --env-id Hopper-v4 --seed 0 --run-dir {folder} --tau 0.1"
    Path("runs/logs").mkdir()
    Path(f"runs/logs/{folder.name}.done").write_text(command)
    benchmark("run", "--algorithms", "td3", "--tau", 0.1)
    assert "0 runs to train in runs; skipped 1" in capsys.readouterr().out


def test_a_closed_pipe_stops_no_sweep():
    Path("quick.py").write_text(QUICK)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sd3_benchmark", "run", "--algorithms", "quick.py", "--seeds", "0", "1"]
    subprocess.run([*command, "--workers", "1"], stdout=writer, stderr=writer, check=True)
    os.close(writer)
    assert len(list(Path().glob("runs/logs/*.done"))) == 2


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
        (["--sweep", "beta", 1, "--sweep", "beta", 2], "swept twice"),
        (["--sweep", "seed", 1, 2], "Use --seeds"),
        (["--algorithms", "td3", "--sweep", "beta", 1, 2], "None of the algorithms has --beta"),
        (["--total-timestep", 5], "Did you mean --total-timesteps"),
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


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_stops_every_job_and_the_sweep_resumes(stop):
    settings = {"total_timesteps": 1000, "checkpoint_minutes": 0}
    sweep = ["run", "--algorithms", "td3", "--env-ids", "MoveCar-v0", "--", *flags(**TINY | settings)]
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the sweep would ignore it
    process = spawn([sys.executable, "-m", "sd3_benchmark", *sweep])
    signal.signal(signal.SIGHUP, previous)
    folder = Path("runs/MoveCar-v0__td3__seed0")
    while not (folder / "model.pt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    jobs = [child for child in psutil.Process(process.pid).children() if "--run-dir" in child.cmdline()]
    process.send_signal(stop)
    assert "The same command resumes" in process.communicate()[0] and process.returncode == 130
    assert jobs and not any(job.is_running() for job in jobs)
    assert "leak" not in Path(f"runs/logs/{folder.name}.log").read_text()
    if stop == signal.SIGINT:
        benchmark(*sweep)
        assert re.search("from step [1-9]", Path(f"runs/logs/{folder.name}.log").read_text())
        assert_same_run(folder, train("td3", env_id="MoveCar-v0", **settings))


def test_speed_times_ours_beside_the_plain_transcription(capfd):
    benchmark("speed", "--env-ids", "MoveCar-v0", "--rounds", 1, "--seconds", 0.1, "--", *flags(**TINY))
    ours, plain = (line.strip("| ").split(" | ") for line in capfd.readouterr().out.splitlines()[2:])
    assert ours[:4] == ["sd3", "MoveCar-v0", "cpu", "ours"] and plain[3] == "plain"
    assert float(plain[5].split("×")[0]) == pytest.approx(float(ours[4]) / float(plain[4]), abs=0.02)
    assert not list(Path().iterdir()) and not psutil.Process().children()[1:]  # one is multiprocessing's own
