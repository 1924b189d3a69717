import importlib.util
import os
import signal

import pytest
import torch
from hypothesis import settings

import stand_in
from helpers import SCRIPTS

for variable in [variable for variable in os.environ if variable.startswith("WANDB_")]:
    del os.environ[variable]
os.environ |= stand_in.environment("http://127.0.0.1:9") | {"WANDB_MODE": "offline"}
signal.signal(signal.SIGINT, signal.default_int_handler)  # under `pytest &`, subprocesses would ignore Ctrl-C
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SCRIPTS)
def name(request):
    """Each algorithm in turn."""
    return request.param


@pytest.fixture
def service(tmp_path, monkeypatch):
    """A stand-in for wandb, to which this process and its children are logged in."""
    with stand_in.serving(tmp_path, monkeypatch) as server:
        yield server


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("box2d") and not importlib.util.find_spec("Box2D"):
        pytest.skip("no Box2D")
