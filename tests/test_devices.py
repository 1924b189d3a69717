"""The GPU path: on fake tensors everywhere, and on a real GPU where there is one."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from helpers import SCRIPTS, TINY, assert_same_run, command, execute, flags, load, make_agent, train, variant
from sd3_extras import speed
from sd3_extras.script import Script

cuda = pytest.mark.cuda


def test_acting_and_updating_stay_on_the_device(name):
    """A fake tensor raises on meeting another device's, on being read, and on a shape that depends on its data."""
    script = variant(name, "meta.py", Adam=lambda parameters, *_, **__: torch.optim.SGD(parameters))  # Adam refuses
    with torch.device("meta"):
        agent = make_agent(script, hidden_sizes=(16, 16))
    with FakeTensorMode(allow_non_fake_inputs=True):
        buffer = script.ReplayBuffer(100, 5, 3, "meta")
        results = [agent.act(torch.empty(5, device="meta"), explore) for explore in (False, True)]
        for _ in range(2):
            results += agent.update(buffer).values()
    assert len(results) >= 8
    assert {result.device.type for result in results} == {"meta"}


def test_each_kind_of_call_is_plain_once_then_captured_once_and_replayed_ever_after(name, capsys):
    """With stand-ins for PyTorch's CUDA graphs, under which the captured step really runs, on the CPU."""
    agent = make_agent(name, hidden_sizes=(16, 16), speedups="on")
    agent.args.cuda = True
    buffer = SCRIPTS[name].ReplayBuffer(100, 5, 3, "cpu")
    buffer.add(torch.rand(15).numpy())
    with patch("torch.cuda.CUDAGraph") as graph, patch("torch.cuda.graph") as capture:
        assert speed.speed_up(agent, agent.args, Script(vars(SCRIPTS[name]))) == "Speed-ups: CUDA graphs."
        for _ in range(10):
            agent.act(torch.rand(5), explore=True)
            logs = agent.update(buffer)
    kinds = 3 if name in ("td3", "td3k") else 2
    assert (capture.call_count, graph.return_value.replay.call_count) == (kinds, 20 - kinds)
    assert not any(value.requires_grad for value in logs.values())
    optimizers = getattr(agent, "critic_optimizers", None) or [agent.critic_optimizer]
    assert optimizers[0].param_groups[0]["capturable"] and capsys.readouterr().out == ""


def on_gpu(name, speedups="on", **settings):
    agent = make_agent(name, cuda=True, speedups=speedups, **settings).cuda()
    speed.speed_up(agent, agent.args, Script(vars(SCRIPTS[name])))
    return agent, SCRIPTS[name].ReplayBuffer(1000, 5, 3, "cuda")


@cuda
def test_graphed_and_eager_training_agree(name, capsys):
    histories = []
    for speedups in ("on", "off"):
        agent, buffer = on_gpu(name, speedups)
        history = []
        for step in range(12):
            if step % 5 == 0:
                torch.manual_seed(step)  # as at the start of an episode
            buffer.add(torch.rand(15).numpy())
            history.append(agent.act(torch.rand(5).cuda(), explore=True).clone())
            history.append({key: value.item() for key, value in agent.update(buffer).items()})
        histories.append([history, agent.state_dict()])
    assert_close(*histories, rtol=1e-5, atol=1e-5)
    assert "without replaying" not in capsys.readouterr().out


@cuda
def test_replays_draw_new_noise(name):
    agent, buffer = on_gpu(name, learning_rate=1e-30, tau=1e-30)
    buffer.add(torch.rand(15).numpy() / 2)
    state = torch.zeros(5, device="cuda")
    assert len({agent.act(state, True)[0].item() for _ in range(8)}) == 8
    losses = [agent.update(buffer)["qf1_loss"].item() for _ in range(12)][4:]
    assert len(set(losses)) == 1 if name == "ddpg" else len(set(losses)) > 5  # DDPG's target has no noise


@cuda
def test_replays_sample_new_transitions(name):
    agent, buffer = on_gpu(name)
    buffer.add([0.0] * 15)
    assert max(agent.update(buffer)["qf1_loss"].item() for _ in range(8)) < 10
    buffer.add([0.0] * 13, 100, False)
    assert 2000 < agent.update(buffer)["qf1_loss"].item() < 8000  # half the batch is off by 100


@cuda
def test_a_replay_never_waits_for_the_host(name):
    agent, buffer = on_gpu(name)
    for _ in range(6):
        buffer.add(torch.rand(15).numpy())
        agent.update(buffer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logs = agent.update(buffer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logs["qf1_loss"].isfinite()


@cuda
def test_a_gpu_run_resumes_exactly(name):
    settings = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 20}, "cuda": True, "eval_frequency": 20}
    settings["speedups"] = "on"
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        train(name, "whole", total_timesteps=100, **settings)
    assert replay.call_count > 150
    train(name, "parts", total_timesteps=60, **settings)
    train(name, "parts", total_timesteps=100, **settings)
    assert_same_run("whole", "parts")


@cuda
@pytest.mark.parametrize("name", ["sd3", "sac"])
def test_a_run_moves_from_a_gpu_to_a_cpu_and_back(name):
    train(name, env_id="Pendulum-v1", cuda=True)
    settings = flags(**TINY | {"cuda": True}, env_id="Pendulum-v1", run_dir="run", total_timesteps=90)
    output, code = execute(command(name, *settings), CUDA_VISIBLE_DEVICES="")
    assert code == 0 and "from step 60" in output, output
    train(name, env_id="Pendulum-v1", cuda=True, total_timesteps=120)
    assert load("run/checkpoint.pt")["optimizers"][0][0]["step"] == 100
