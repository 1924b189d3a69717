"""The paper's experiments, and their shell scripts."""

import os
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest

from fake_results import fake_run, unrendered  # noqa: F401
from helpers import ROOT, TINY, benchmark, execute, flags
from sd3_benchmark.results.display.tables import read_csv

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
JOBS = {"main": 160, "replicate": 49, "sd2": 80, "td3k": 80, "beta": 30, "movecar": 500, "bias": 25, "landscape": 5}


def planned(capsys, *arguments):
    benchmark("experiment", *arguments, "--dry-run")
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("name", "count"), JOBS.items())
def test_each_experiment_plans_its_runs_and_passes_flags_on(name, count, capsys):
    commands = planned(capsys, name, "--out", "a b", "--", "--total-timesteps", 7)
    assert len({command[7] for command in commands}) == count
    assert all("/a b/" in command[7] and command[-2:] == ["--total-timesteps", "7"] for command in commands)
    assert f'experiment {name} "$@"' in (ROOT / f"benchmark/{name}.sh").read_text(encoding="utf-8")


def test_a_shell_script_passes_its_flags_on_and_the_users_win():
    command = [ROOT / "benchmark/beta.sh", "--dry-run", "--seeds", "7", "--sweep", "beta", "3", "--exp-name", "a b"]
    output, code = execute(command, PATH=PATH)
    assert code == 0
    assert shlex.split(output)[4:6] + shlex.split(output)[8:] == ["--seed", "7", "--beta", "3", "--exp-name", "a b"]


def test_the_replication_trains_its_table_in_order(capsys):
    commands = planned(capsys, "replicate")
    assert list(Counter(" ".join([command[3], *command[8:]]) for command in commands).items()) == [
        ("paper_envs:Hopper-v2 --total-timesteps 205000", 10),
        ("Hopper-v4 --beta 0.05", 1),
        ("paper_envs:HalfCheetah-v2 --total-timesteps 205000", 6),
        ("paper_envs:Walker2d-v2 --total-timesteps 205000", 6),
        ("paper_envs:Swimmer-v2 --total-timesteps 105000", 6),
        ("BipedalWalker-v3 --total-timesteps 105000", 6),
        ("LunarLanderContinuous-v3 --total-timesteps 105000", 6),
        ("paper_envs:Ant-v2 --total-timesteps 105000", 4),
        ("paper_envs:Humanoid-v2 --total-timesteps 105000", 4),
    ]


@pytest.mark.usefixtures("unrendered")
def test_each_finished_row_is_compared_by_the_papers_measure_whatever_the_others_do(capsys):
    Path("failing.py").write_text("raise SystemExit(1)")
    request = ["replicate", "--algorithms", "failing.py", "--seeds", 0, "--workers", 9]
    for command in planned(capsys, *request)[:2]:
        total = 205_000 if "paper_envs" in command[3] else 1_000_000
        settings = {"env_id": command[3], "total_timesteps": total, "eval_frequency": 5000}
        folder = fake_run(1, "sd3", folder=command[7], steps=range(0, total + 1, 5000), **settings)
        (folder / "sd3_continuous.py").unlink()
        (folder.parent / "logs").mkdir()
        (folder.parent / f"logs/{folder.name}.done").write_text(shlex.join(command))
    with pytest.raises(SystemExit, match="7 of 9 runs failed"):
        benchmark("experiment", *request)
    means = {path.parent.name: read_csv(path)[0]["mean"] for path in Path().glob("figures/replicate/*/summary.csv")}
    assert means == {"hopper": "1825", "million": "9800"}  # the means from 160,000 and from 960,000 steps on


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_each_experiment_runs_to_its_figures(name):
    envs = [] if name == "replicate" else ["--env-ids", "Hopper-v4"]
    benchmark("experiment", name, "--seeds", 0, *envs, "--", *flags(**TINY, total_timesteps=60))
    figure = name if name in ("bias", "landscape") else "curves"
    assert len(list(Path("figures", name).rglob(f"{figure}.png"))) == {"landscape": 3, "replicate": 7}.get(name, 1)
    benchmark("compare", f"runs/{name}")
    assert len(read_csv(Path("figures/summary.csv"))) == len(list(Path("runs").rglob("eval.csv"))) > 1
