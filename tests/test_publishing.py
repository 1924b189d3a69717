"""`sd3-benchmark upload` and `report`, with the real wandb client against a stand-in on loopback."""

import json
import shutil
import sys
import zipfile
from pathlib import Path
from statistics import fmean

import pytest
import wandb

from fake_results import fake_run, unrendered, written_curves  # noqa: F401
from helpers import SCRIPTS, TESTS, TINY, benchmark, contents, execute, flags, stopped_at, train
from sd3_extras import claim
from sd3_extras.tracking.description import Description
from stand_in import ENTITY, HeldRun

EVALUATION = "eval/episodic_return"


def made_up(run_id, final, algorithm="sd3", seed=0, **more):
    return fake_run(final, algorithm, seed, f"runs/{run_id}", run_id=run_id, **more)


def hold(service, folder, last_step=100, final=1.0):
    """As if the folder had been uploaded, but quickly enough for hundreds."""
    config = json.loads((folder / "config.json").read_text())
    sent = {key: {"value": value} for key, value in Description(folder, config).for_init()["config"].items()}
    run = HeldRun("sd3-rl", config["run_id"], {"config": json.dumps(sent), "displayName": folder.name})
    run.summary = {"global_step": last_step, EVALUATION: final}
    service.runs[run.project, run.id] = run


def selected(service, run_set):
    """The runs that pass a run set's filter."""
    (condition,) = run_set["filters"]["filters"]
    assert (condition["key"], condition["op"]) == ({"section": "run", "name": "name"}, "IN")
    assert not condition.get("disabled") and run_set["enabled"] and not run_set["selections"]["tree"]
    return [run for run in service.runs.values() if run.id in condition["value"]]


def sections(service):
    """The latest report's blocks, by their heading."""
    found = {}
    for block in json.loads(service.reports[-1]["spec"])["blocks"]:
        if block["type"] == "heading":
            blocks = found.setdefault(block["children"][0]["text"], [])
        elif block["type"] != "paragraph":
            blocks.append(block)
    return found


def drawn(service):
    """By environment and legend, the runs that wandb would average into one curve."""
    curves = {}
    for env, blocks in sections(service).items():
        for grid in [block["metadata"] for block in blocks if block["type"] == "panel-grid"]:
            count = 0
            for run_set in grid["runSets"]:
                runs = selected(service, run_set)
                keys = [key["name"].removesuffix(".value") for key in run_set["grouping"] if key["section"] == "config"]
                assert keys and len({str([run.config[key] for key in keys]) for run in runs}) == 1
                curves[env, run_set["name"]] = runs
                count += len(runs)
            for panel in grid["panelBankSectionConfig"]["panels"]:
                config = panel["config"]
                assert (config["xAxis"], config["groupAgg"]) == ("global_step", "mean")
                assert config["groupRunsLimit"] >= count and config["limit"] >= len(grid["runSets"])
    return curves


def ids_drawn(service):
    return {key: [run.id for run in runs] for key, runs in drawn(service).items()}


def refusal(*arguments):
    with pytest.raises(SystemExit) as exit:
        benchmark(*arguments)
    assert isinstance(exit.value.code, str)
    return exit.value.code


def test_upload_publishes_untracked_runs_once_and_changes_no_file(service, capsys):
    made_up("a", 10, wandb_project_name="sd3-rl", wandb_entity=None)
    made_up("b", 30, seed=1, wandb_project_name="sd3-rl", wandb_entity=None, env_kwargs={"token": "hunter2"})
    before = contents("runs")
    benchmark("upload", "runs")
    assert service.runs["sd3-rl", "a"].points(EVALUATION) == [(0, 0), (50, 5), (100, 10)]
    assert service.runs["sd3-rl", "b"].points(EVALUATION) == [(0, 0), (50, 15), (100, 30)]
    assert not [body for body in service.traffic if b"hunter2" in body]
    assert not [run for run in service.runs.values() if "wandb-metadata.json" in run.files]

    service.forbidden = {"UpsertBucket"}
    benchmark("upload", "runs")
    assert capsys.readouterr().out.endswith("Sent 0 of 2 runs. wandb had 2 already.\n")
    assert contents("runs") == before


def test_a_copy_of_a_folder_does_not_undo_the_extension_of_the_original(service):
    fake_run(10, folder="runs/extended", run_id="a", total_timesteps=150, steps=(0, 50, 100, 150))
    fake_run(10, folder="runs/old", run_id="a")
    benchmark("upload", "runs")
    assert (service.run.config["total_timesteps"], service.run.summary["global_step"]) == (150, 150)


def test_upload_fails_where_the_history_does_not_arrive_and_works_when_repeated(service, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    made_up("a", 10)
    service.forbidden = {"file_stream"}
    assert "wandb doesn't show all of runs/a" in refusal("upload", "runs")
    service.forbidden = set()
    benchmark("upload", "runs")
    assert service.run.points(EVALUATION) == [(0, 0), (50, 5), (100, 10)]


def test_upload_takes_a_folder_of_format_1(service):
    zipfile.ZipFile(TESTS / "format-1.zip").extractall("old")
    table = sorted(Path("old").rglob("eval.csv"))[0]
    benchmark("upload", table.parent)
    steps = sorted({int(line.split(",")[0]) for line in table.read_text().splitlines()[1:]})
    sent = [step for step, _ in service.run.points(EVALUATION)]
    assert sent and sent == steps[: len(sent)]


def test_upload_sends_an_unfinished_run_up_to_its_checkpoint_and_names_what_it_cannot_send(service, capsys):
    settings = {"env_id": "MoveCar-v0", "env_kwargs": {"max_episode_steps": 20}, "checkpoint_minutes": 0}
    with stopped_at(SCRIPTS["sd2"], 55):
        train("sd2", "runs/stopped", **settings, eval_frequency=10)
    shutil.copytree("runs/stopped", "runs/busy")
    made_up("early", 10, steps=(0,))
    damaged = made_up("damaged", 10) / "eval.csv"
    damaged.write_text(damaged.read_text().replace("4.0", "nan"))

    with claim.locked(Path("runs/busy")):
        message = refusal("upload", "runs", "--wandb-project-name", "paper")
    assert "Another process is training in runs/busy" in message and "damaged/eval.csv is damaged" in message
    assert "Left out runs/early" in capsys.readouterr().err
    assert [step for step, _ in service.run.points(EVALUATION)] == [0, 10, 20, 30]

    train("sd2", "runs/stopped", **settings, eval_frequency=10, track=True)
    assert service.run.project == "paper"
    assert [step for step, _ in service.run.points(EVALUATION)] == [0, 10, 20, 30, 40, 50, 60]


def test_the_report_draws_the_curves_of_compare(service, unrendered, capsys):  # noqa: F811
    made_up("a0", 10)
    made_up("a1", 30, seed=1, threads=4)
    made_up("again", 30, seed=1)
    made_up("beta", 50, beta=0.0)
    made_up("long", 60, total_timesteps=150, steps=(0, 50, 100, 150))
    made_up("edited", 70, source="x = 1")
    made_up("td0", 4, "td3")
    made_up("td1", 8, "td3", seed=1)
    made_up("named", 9, "td3", env_id="Ant-v4", exp_name="a|b ${x}")
    made_up("one", 1, env_id="it's:a/b-v0", env_kwargs={"token": "hunter1"})
    made_up("other", 2, env_id="it's:a/b-v0", env_kwargs={"token": "hunter2"})
    benchmark("upload", "runs")
    hold(service, made_up("crashed", 99, seed=2, steps=(0, 50)), last_step=50)
    service.runs["sd3-rl", "foreign"] = HeldRun("sd3-rl", "foreign", {"displayName": "ppo"})

    benchmark("report")
    output = capsys.readouterr()
    assert output.out.endswith(f"{service.url}/{ENTITY}/sd3-rl/reports/SD3-and-its-baselines--view1\n")
    assert "crashed [crashed]: unfinished, at step 50 of 100" in output.err and "ppo [foreign]" in output.err
    assert "again [again] repeats a1 [a1]" in output.err
    assert not [body for body in service.traffic if b"hunter" in body]

    benchmark("compare", "runs", "--band", "se")
    expected = {(one.env, f"{one.label}, n = {len(one.seeds)}"): one for one in written_curves()}
    curves = drawn(service)
    assert curves.keys() == expected.keys() and len(curves) == 8
    for key, runs in curves.items():
        one = expected[key]
        assert [run.config["seed"] for run in runs] == one.seeds
        assert [run.points(EVALUATION) for run in runs] == [
            list(zip(one.steps, row, strict=True)) for row in one.values
        ]
    means = sorted(fmean(run.summary[EVALUATION] for run in runs) for runs in curves.values())
    assert means == [1, 2, 6, 9, 20, 50, 70, 90]

    heading, blocks = next(iter(sections(service).items()))
    tables = [block["content"] for block in blocks if block["type"] == "markdown-block"]
    assert heading == "Summary" and "\n".join(tables) == Path("figures/summary.md").read_text(encoding="utf-8")


def test_the_report_takes_folders_environments_and_pooling(service, capsys):
    hold(service, made_up("a", 1, beta=1))
    hold(service, made_up("b", 1, seed=1, beta=2, gamma=0.9))
    hold(service, made_up("c", 1, env_id="mine:Ant-v4"))
    made_up("local", 1, seed=2)

    benchmark("report", "runs/a", "runs/local")
    assert ids_drawn(service) == {("Hopper-v4", "SD3, n = 1"): ["a"]}
    assert "Left out runs/local: it isn't in sd3-rl" in capsys.readouterr().err
    benchmark("report", "--env-ids", "Ant-v4", "Swimmer-v4")
    assert ids_drawn(service) == {("Ant-v4", "SD3, n = 1"): ["c"]}
    assert "no finished run on Swimmer-v4" in capsys.readouterr().err
    benchmark("report", "--env-ids", "Hopper-v4", "--pool", "beta", "gamma")
    assert ids_drawn(service) == {("Hopper-v4", "SD3, n = 2"): ["a", "b"]}
    benchmark("report", "--env-ids", "Hopper-v4", "--group-by", "algorithm", "beta")
    assert [label for _, label in drawn(service)] == ["SD3 (beta=1), n = 1", "SD3 (beta=2), n = 1"]

    benchmark("report", "--dry-run")
    assert len(service.reports) == 4
    assert "groupRunsLimit" in Path("report.json").read_text(encoding="utf-8")
    assert "Can't group by betta" in refusal("report", "--group-by", "betta")


def test_one_seed_with_two_results_is_refused_until_one_is_left_out(service):
    hold(service, made_up("a", 1), final=1)
    hold(service, made_up("b", 2), final=2)
    assert "a [a] and b [b] are both seed 0" in refusal("report") and "--leave-out" in refusal("report")
    benchmark("report", "--leave-out", "a")
    assert ids_drawn(service) == {("Hopper-v4", "SD3, n = 1"): ["b"]}


def test_every_run_counts_where_there_are_hundreds(service, monkeypatch):
    for algorithm in ("ddpg", "td3", "sd3"):
        for seed in range(110):
            hold(service, made_up(f"{algorithm}-{seed}", 1, algorithm, seed), final=seed)
    benchmark("report")
    assert [len(runs) for runs in drawn(service).values()] == [110] * 3 and len(sections(service)["Hopper-v4"]) == 1

    monkeypatch.setattr("sd3_benchmark.publishing.blocks.MOST_RUNS", 250)
    benchmark("report")
    assert [len(runs) for runs in drawn(service).values()] == [110] * 3 and len(sections(service)["Hopper-v4"]) == 2


def test_without_a_login_both_are_refused(service, monkeypatch):
    made_up("a", 1)
    monkeypatch.delenv("WANDB_API_KEY")
    assert "wandb login" in refusal("report") and "wandb login" in refusal("upload", "runs")


def test_a_report_that_cannot_be_made_is_refused(service, monkeypatch):
    hold(service, made_up("a", 1))
    assert "no runs in a project sd3-lr" in refusal("report", "--wandb-project-name", "sd3-lr")
    assert "--wandb-entity" in refusal("report", "--wandb-entity", "bal")
    assert "No finished run" in refusal("report", "--env-ids", "Hoper-v4")
    for operation in ("Viewer", "Runs", "upsertView"):
        service.forbidden = {operation}
        message = refusal("report")
        assert "wandb login --relogin" in message and "\n" not in message
    service.status = 503
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    assert "is down" in refusal("report")
    assert not service.reports


def test_an_experiment_with_track_ends_with_a_report_on_its_own_runs(service, unrendered, capsys):  # noqa: F811
    hold(service, fake_run(1, folder="elsewhere", run_id="elsewhere", env_id="MoveCar-v0"))
    small = flags(**TINY, total_timesteps=120, algorithms="sd2", seeds=0)
    benchmark("experiment", "movecar", *small, "--track")
    assert capsys.readouterr().out.endswith("/reports/sd3-rl:-movecar--view1\n")
    ((run,),) = drawn(service).values()
    assert run.config["algorithm"] == "sd2"

    (grid,) = sections(service)["MoveCar-v0"]
    for panel in grid["metadata"]["panelBankSectionConfig"]["panels"]:
        assert run.points(*panel["config"]["metrics"])


@pytest.mark.slow
def test_offline_an_experiment_names_the_commands_that_make_its_report(service, unrendered, capsys, monkeypatch):  # noqa: F811
    with monkeypatch.context() as offline:
        offline.setenv("WANDB_MODE", "offline")
        benchmark("experiment", "movecar", *flags(**TINY, total_timesteps=120, algorithms="sd2", seeds=0), "--track")
        assert "`wandb sync` and `sd3-benchmark report runs/movecar`" in capsys.readouterr().out
        assert "offline" in refusal("upload", "runs") and not service.traffic
    wandb.teardown()
    output, status = execute([sys.executable, "-m", "wandb", "sync", "--yes"])
    assert status == 0, output
    benchmark("report", "runs/movecar")
    assert list(drawn(service)) == [("MoveCar-v0", "SD2, n = 1")]
