"""`--track`, with the real wandb client against a stand-in on loopback."""

import csv
import json
import os
import re
import shutil
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import psutil
import pytest
import wandb
import yaml

from helpers import (
    ROOT,
    SCRIPTS,
    TESTS,
    TINY,
    assert_same_run,
    benchmark,
    command,
    contents,
    edited_script,
    execute,
    flags,
    run_main,
    scalars,
    stopped_at,
    train,
    variant,
)
from sd3_extras.tracking.offline import last_logged_step
from stand_in import API_KEY, ENTITY

EVALUATION = "eval/episodic_return"
SCRIPT = SCRIPTS["sd2"]
# Episodes end, and checkpoints fall, at every 20th step.
SETTINGS = {"env_id": "MoveCar-v0", "eval_frequency": 30, "eval_episodes": 2, "checkpoint_minutes": 0}
SHORT_EPISODES = {"max_episode_steps": 20}
TOKEN = "hunter2-very-secret"


def tracked(steps=120, script=SCRIPT, run_dir="run", **more):
    return train(
        script, run_dir, **SETTINGS | {"env_kwargs": SHORT_EPISODES, "track": True} | more, total_timesteps=steps
    )


def arguments(steps=120, env_kwargs=SHORT_EPISODES):
    return flags(**TINY | SETTINGS, env_kwargs=json.dumps(env_kwargs), total_timesteps=steps, run_dir="run", track=True)


def config_of(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())


def scalars_of(folder):
    """TensorBoard reads the files in the order of their names, which doesn't tell two starts in one second apart."""
    with TemporaryDirectory() as ordered:
        for number, path in enumerate(sorted(Path(folder).glob("*tfevents*"), key=os.path.getmtime)):
            shutil.copy(path, Path(ordered, f"tfevents.{number}"))
        return scalars(ordered)


def assert_whole(held, folder="run"):
    """wandb has every evaluation and every other scalar of the folder, once, and nothing else."""
    returns = defaultdict(list)
    for row in csv.DictReader(Path(folder, "eval.csv").read_text().splitlines()):
        returns[int(row["step"])].append(float(row["return"]))
    assert held.points(EVALUATION) == [(step, pytest.approx(fmean(values))) for step, values in returns.items()]
    expected = scalars_of(folder)
    assert {key for row in held.history for key in row if "/" in key} == expected.keys() | {EVALUATION}
    for tag, points in expected.items():
        assert held.points(tag) == [(step, pytest.approx(value)) for step, value in points], tag
    assert (held.id, held.state) == (config_of(folder)["run_id"], "finished")
    assert held.config["total_timesteps"] == held.summary["global_step"] == config_of(folder)["total_timesteps"]


def evaluated_steps(held):
    return [step for step, _ in held.points(EVALUATION)]


@pytest.fixture
def impatient(monkeypatch):
    """The client gives up on an outage at once."""
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_X_DISABLE_VIEWER", "true")


def kill_at_evaluation(step, **environment):
    doomed = [sys.executable, TESTS / "doomed.py", "SIGKILL", "evaluation", str(step), SCRIPT.SCRIPT, *arguments()]
    output, status = execute(doomed, WANDB_SERVICE="", **environment)  # with a client process of its own
    assert status == -signal.SIGKILL, output


def at_step(step, action):
    """Our script, which does something just before that step."""

    class Buffer(SCRIPT.ReplayBuffer):
        def add(self, *transition):
            if self.steps + 1 == step:
                action()
            super().add(*transition)

    return variant("sd2", "sd2_continuous.py", ReplayBuffer=Buffer)


def test_a_run_arrives_whole_with_its_settings_and_script_and_learns_the_same(service):
    tracked(wandb_project_name="paper")
    held = service.run
    assert_whole(held)
    assert evaluated_steps(held) == [0, 30, 60, 90, 120]
    assert (held.project, held.fields["displayName"]) == ("paper", "run")
    assert held.config.items() >= config_of().items()
    assert held.files["sd2_continuous.py"] == SCRIPT.SOURCE
    assert b"step 60: evaluation return" in held.files["output.log"]
    assert_same_run("run", tracked(run_dir="untracked", track=False))
    assert len(service.runs) == 1


def test_seeds_share_a_group_and_other_experiments_do_not(service):
    for folder, more in {"a": {}, "b": {"seed": 1, "threads": 1}, "c": {"beta": 5}, "d": {"tau": 0.5}}.items():
        tracked(20, run_dir=folder, **more)
    a, b, c, d = (held.fields["groupName"] for held in service.runs.values())
    assert a == b and len({a, c, d}) == 3
    assert re.fullmatch(r"MoveCar-v0 sd2_continuous beta=5(\.0)? \w{6}", c)
    assert all(sorted(held.fields["tags"]) == ["MoveCar-v0", "sd2"] for held in service.runs.values())


def test_a_kill_leaves_no_hole_and_no_step_twice(service):
    with stopped_at(SCRIPT, 25):
        tracked()
    kill_at_evaluation(90)
    assert evaluated_steps(service.run) in ([0], [0, 30], [0, 30, 60])
    tracked()
    assert_whole(service.run)


def test_steps_that_a_resume_does_differently_arrive_as_the_folder_has_them(service):
    with stopped_at(SCRIPT, 95):
        tracked()
    assert (evaluated_steps(service.run), service.run.state) == ([0, 30, 60], "failed")
    first_attempt = Path("run/eval.csv").read_text().splitlines()[-1]

    def other_simulator(args):
        return SCRIPT.Monitor(SCRIPT.gym.wrappers.TransformReward(SCRIPT.make_env(args), lambda reward: reward + 1))

    tracked(script=variant("sd2", "sd2_continuous.py", make_env=other_simulator))
    assert first_attempt.startswith("90,") and first_attempt not in Path("run/eval.csv").read_text()
    assert_whole(service.run)


def test_an_extension_goes_on_in_the_same_run_and_can_be_cut_back_to_its_checkpoint(service):
    tracked(50)
    with stopped_at(SCRIPT, 75):
        tracked(200)
    tracked(70)
    assert_whole(service.run)
    assert evaluated_steps(service.run) == [0, 30, 50, 60, 70]


def test_track_added_on_a_resume_sends_what_came_before(service):
    with stopped_at(SCRIPT, 95):
        tracked(track=False)
    assert not service.traffic
    tracked()
    assert_whole(service.run)


def test_track_added_to_a_finished_run_sends_it_and_the_folder_remembers_the_project(service):
    tracked(track=False)
    tracked(wandb_project_name="late")
    assert_whole(service.run)
    before = contents("run")
    tracked()
    assert_whole(service.run)
    assert service.run.project == "late" and contents("run") == before


def test_a_tracked_run_sends_its_first_steps_long_before_the_usual_checkpoint(service, monkeypatch):
    monkeypatch.setattr("sd3_extras.training.FIRST_TRACKED_SECONDS", 0)
    with stopped_at(SCRIPT, 25):
        tracked(checkpoint_minutes=5)
    assert evaluated_steps(service.run) == [0]


def test_a_copys_own_tensorboard_scalars_arrive(service):
    line = "            if step % 100 == 0:\n"
    script = edited_script(
        "sd2", "mine.py", {line: f"            logger.writer.add_scalar('my/twice', 2 * step, step)\n{line}"}
    )
    tracked(20, script)
    assert service.run.points("my/twice") == [(step, 2 * step) for step in range(1, 21)]


def test_offline_starts_become_one_whole_run_by_wandb_sync(service, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY")
    with stopped_at(SCRIPT, 50):
        tracked()
    kill_at_evaluation(90, WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL="0.01")
    tracked()
    tracked()
    wandb.teardown()
    assert not service.traffic

    Path("run").rename("moved")
    output, status = execute(
        [sys.executable, "-m", "wandb", "sync", "--yes"], WANDB_MODE="online", WANDB_API_KEY=API_KEY
    )
    assert status == 0 and "ERROR" not in output, output
    assert_whole(service.run, "moved")
    assert service.run.files["sd2_continuous.py"] == SCRIPT.SOURCE


def test_a_long_offline_log_is_read_up_to_wherever_it_was_cut(service):
    with wandb.init(project="paper", id="long", mode="offline") as run:
        for step in range(1000):
            run.log({"global_step": step, "filler": "x" * (step % 97)}, step=step, commit=True)
    wandb.teardown()
    assert last_logged_step(Path("wandb"), "paper", "long") == 999
    assert last_logged_step(Path("wandb"), "another", "long") == -1

    (log,) = Path("wandb").glob("offline-run-*/run-long.wandb")
    content = log.read_bytes()
    log.write_bytes(content[: content.rindex(b"x" * 96)])  # the last step with that filler is 969
    assert last_logged_step(Path("wandb"), "paper", "long") == 968


def test_wandb_can_be_disabled(service, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    tracked(20)
    assert not service.traffic and "Warning" not in capsys.readouterr().out


def test_an_outage_at_a_resume_stops_nothing_and_a_later_start_sends_the_rest(service, impatient, capsys):
    with stopped_at(SCRIPT, 50):
        tracked()
    service.status = 503
    tracked()
    output = capsys.readouterr().out
    assert "is down" in output and "`sd3-benchmark upload run`" in output
    assert evaluated_steps(service.run) == [0, 30]
    assert_same_run("run", tracked(run_dir="untracked", track=False))
    with pytest.raises(SCRIPT.RunError, match="is down"):
        tracked()  # with nothing to train, the upload is the whole job

    service.status = 200
    tracked()
    assert_whole(service.run)


def test_an_outage_that_ends_during_training_is_made_up_for_at_the_end(service, impatient):
    service.status = 503
    tracked(script=at_step(50, lambda: setattr(service, "status", 200)))
    assert_whole(service.run)


def test_an_outage_that_begins_during_training_does_not_hold_up_the_end(service, impatient, capsys):
    tracked(script=at_step(50, lambda: setattr(service, "status", 503)))
    assert "`sd3-benchmark upload run`" in capsys.readouterr().out
    assert 120 not in evaluated_steps(service.run)
    service.status = 200
    tracked()
    assert_whole(service.run)


def test_training_outlives_the_clients_own_process(service, impatient):
    def kill_the_client():
        (core,) = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
        core.kill()

    tracked(script=at_step(50, kill_the_client))
    assert_same_run("run", tracked(run_dir="untracked", track=False))
    with suppress(SystemExit, OSError):
        wandb.teardown()
    tracked()
    assert_whole(service.run)


def test_a_run_that_was_deleted_in_wandb_trains_on_and_gets_a_new_one_on_request(service, impatient, capsys):
    tracked(60)
    service.delete(service.run)
    tracked()
    assert "`sd3-benchmark upload --new`" in capsys.readouterr().out
    assert Path("run/eval.csv").read_text().splitlines()[-1].startswith("120,") and not service.runs
    benchmark("upload", "run", "--new")
    tracked(140)
    assert_whole(service.run)


def test_without_a_login_it_fails_at_once_and_works_after_one(service, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    output, status = execute(command("sd2", *arguments()))
    assert status == 1 and "wandb login" in output and "Traceback" not in output and len(output.splitlines()) <= 2
    assert not Path("run").exists()

    output, status = execute([sys.executable, "-m", "wandb", "login", API_KEY])
    assert status == 0, output
    run_main(SCRIPT, *arguments())
    assert_whole(service.run)


@pytest.mark.parametrize("operation", ["RunResumeStatus", "UpsertBucket"])
def test_a_rejection_refuses_a_new_run_but_not_a_resumed_one(service, operation, capsys):
    service.forbidden = {operation}
    with pytest.raises(SCRIPT.RunError, match="permission denied.*--wandb-entity.*wandb login"):
        tracked()
    assert not Path("run").exists()

    tracked(60, track=False)
    tracked()
    assert "permission denied" in capsys.readouterr().out and config_of()["total_timesteps"] == 120


TALKATIVE = """
import gymnasium as gym
from movecar_env import MoveCar

def make(api_token):
    print("Connecting with", api_token)
    return MoveCar()

gym.register("Remote-v0", make, max_episode_steps=20)
"""


def assert_nowhere(service):
    assert service.traffic and not [body for body in service.traffic if TOKEN.encode() in body]


def test_a_token_stays_out_of_the_config_the_command_line_the_console_and_the_files(service):
    Path("remote.py").write_text(TALKATIVE)
    Path("mine.py").write_text(f"{SCRIPT.SOURCE.decode()}\nDEFAULT_TOKEN = {TOKEN!r}\n")
    words = [*arguments(40, {"api_token": TOKEN}), "--env-id", "remote:Remote-v0"]
    output, status = execute([sys.executable, "mine.py", *words], WANDB_SAVE_CODE="true")
    assert status == 0 and TOKEN in output, output
    assert config_of()["env_kwargs"] == {"api_token": TOKEN}
    assert service.run.config["env_kwargs"] == {"api_token": "***"}
    assert_whole(service.run)
    assert_nowhere(service)


def test_a_script_alone_logs_to_wandb_and_a_later_upload_completes_that_run(service):
    Path("remote.py").write_text(TALKATIVE.replace("print", "str.split"))
    Path("sd3_extras.py").write_text("raise ModuleNotFoundError")  # beside the script, it hides the installed one
    shutil.copy(SCRIPT.SCRIPT, "mine.py")
    settings = {"env_id": "remote:Remote-v0", "eval_frequency": 50, "track": True}
    words = flags(**TINY, **settings, env_kwargs=json.dumps({"api_token": TOKEN}), total_timesteps=130, run_dir="run")
    output, status = execute([sys.executable, "mine.py", *words])
    assert status == 0 and "without the checks" in output, output
    held = service.run
    assert (held.project, held.config["algorithm"], evaluated_steps(held)) == ("sd3-rl", "mine", [0, 50, 100, 130])
    assert "run_id" not in config_of()

    benchmark("upload", "run")
    assert_whole(service.run)
    assert service.run.config["env_kwargs"] == {"api_token": "***"}
    assert_nowhere(service)


def manuals_sweep():
    return re.search(r"```yaml\n(.*?)```", (ROOT / "docs/tracking.md").read_text(), re.DOTALL)[1]


def assign(service, run_id, **values):
    parameters = {name: {"value": value} for name, value in values.items()}
    program = yaml.safe_load(service.sweep)["program"]
    service.assignments.append({"type": "run", "run_id": run_id, "program": program, "args": parameters})


def run_agent(service):
    shutil.copy(SCRIPTS["sd3"].SCRIPT, ".")
    agent = ["-m", "wandb", "agent", f"{ENTITY}/swept/sweep1", "--count", str(len(service.assignments))]
    output, status = execute([sys.executable, *agent], PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
    assert status == 0, output


def test_a_run_takes_the_agents_id_and_project_and_keeps_them_on_a_resume(service, monkeypatch):
    with monkeypatch.context() as agent:
        for name, value in {"SWEEP_ID": "sweep1", "RUN_ID": "agents01", "PROJECT": "swept"}.items():
            agent.setenv(f"WANDB_{name}", value)
        run_main(SCRIPT, *arguments(40), "--beta=0.5", "--no_importance_sampling")
    wandb.teardown()
    tracked(beta=0.5, importance_sampling=False)
    assert (service.run.id, service.run.project, service.run.fields["sweep"]) == ("agents01", "swept", "sweep1")
    assert_whole(service.run)


@pytest.mark.slow
@pytest.mark.parametrize("importance_sampling", [True, False])
def test_the_manuals_sweep_runs_under_the_agent_and_a_resume_continues_its_run(service, importance_sampling):
    sweep = yaml.safe_load(manuals_sweep())
    assert importance_sampling in sweep["parameters"]["importance_sampling"]["values"]
    values = {name: parameter["values"][-1] for name, parameter in sweep["parameters"].items()}
    values["importance_sampling"] = importance_sampling
    small = {"env_id": "MoveCar-v0", "eval_frequency": 30}
    sweep["command"] += flags(**TINY, **small, total_timesteps=40)
    service.sweep = yaml.safe_dump(sweep)
    assign(service, "agents01", **values)
    run_agent(service)

    (folder,) = Path("runs").iterdir()
    assert config_of(folder).items() >= (values | {"run_id": "agents01", "wandb_project_name": "swept"}).items()
    assert (service.run.project, service.run.fields["sweep"]) == ("swept", "sweep1")
    assert_whole(service.run, folder)

    train("sd3", folder, **small, **values, total_timesteps=70, track=True)
    assert evaluated_steps(service.run) == [0, 30, 40, 60, 70]
    assert_whole(service.run, folder)


@pytest.mark.slow
def test_a_service_that_refuses_connections_is_an_outage_too(service, capsys):
    service.shutdown()
    service.server_close()
    tracked()
    assert capsys.readouterr().out.count("is down, or can't be reached") == 2
    assert_same_run("run", tracked(run_dir="untracked", track=False))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_client_reaches_the_stand_in_and_no_other_address(service):
    trace = ["strace", "-f", "-o", "trace", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    output, status = execute([*trace, *command("sd2", *arguments())])
    assert status == 0, output
    addresses = re.findall(r"sa_family=AF_INET6?, (.*?)}", Path("trace").read_text())
    assert set(addresses) == {f'sin_port=htons({service.server_port}), sin_addr=inet_addr("127.0.0.1")'}
