"""A sweep on a real one-node SLURM, which the test starts on loopback. As root, with Debian's slurm-wlm and munge:

pytest -m slurm
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from helpers import TINY, assert_same_run, flags, spawn, train

pytestmark = pytest.mark.slurm
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
KillWait=2
JobRequeue=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=tests Nodes={host} State=UP Hidden=YES
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch):
    with ExitStack() as stack:

        def start(*command):
            daemon = subprocess.Popen(command)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        host = socket.gethostname().split(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home, ports=(free_port(), free_port())))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: slurm("sinfo", "--all", "--noheader", "--format=%T") == "idle", 30)
        yield
        slurm("scancel", "--partition=tests")
        wait_for(lambda: not slurm("squeue", "--all", "--noheader"))


def start_sweep(settings, at_a_time=2):
    grid = ["--algorithms", "td3", "--env-ids", "MoveCar-v0", "--seeds", "0", "1", "2", "--out", "my runs"]
    cluster = ["--slurm", "--partition", "tests", "--time", "10", "--memory", "1G"]
    sweep = spawn([sys.executable, "-m", "sd3_benchmark", "run", *grid, *cluster, "--", *flags(**TINY | settings)])
    wait_for(lambda: sweep.poll() is not None or len(list(Path().glob("my runs/*/model.pt"))) == at_a_time)
    assert sweep.poll() is None, sweep.communicate()[0]
    return sweep


def test_requeued_jobs_resume_and_finish(cluster):
    settings = {"total_timesteps": 16_000, "checkpoint_minutes": 0.005}  # long enough to outlast the wait for SIGKILL
    sweep = start_sweep(settings)
    slurm("scontrol", "requeue", "1_0")  # as a pre-emption does
    slurm("scancel", "--signal=USR2", "1_1")  # as SLURM does shortly before the time limit
    output = sweep.communicate(timeout=400)[0]
    assert sweep.returncode == 0 and "[3/3] finished" in output, output
    for seed, starts in enumerate([2, 2, 1]):
        name = f"MoveCar-v0__td3__seed{seed}"
        steps = re.findall(r"Training from step (\d+)", Path(f"my runs/logs/{name}.log").read_text())
        assert len(set(steps)) == starts
        assert_same_run(Path("my runs", name), train("td3", name, env_id="MoveCar-v0", seed=seed, **settings))


def test_a_job_gets_a_cpu_per_thread_and_an_interrupt_cancels_the_array(cluster):
    sweep = start_sweep({"total_timesteps": 10**6, "checkpoint_minutes": 0.005, "threads": 2}, at_a_time=1)
    assert slurm("squeue", "--all", "--noheader", "--states=running", "--format=%C") == "2"
    sweep.terminate()
    assert "Stopped every job" in sweep.communicate(timeout=60)[0]
    wait_for(lambda: not slurm("squeue", "--all", "--noheader"), 30)
