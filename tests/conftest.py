import os
import signal

import pytest
import torch
from hypothesis import settings

from helpers import SCRIPTS

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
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


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
