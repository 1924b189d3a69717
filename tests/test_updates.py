"""Every update against the plain transcription, and the identities within the family."""

import math

import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from helpers import SCRIPTS, Batches, fixed_noise, make_agent, networks, plain_twin, run_updates, weights

SMALL = {"hidden_sizes": (48, 32), "batch_size": 24, "tau": 0.3}


def with_distinct_targets(agent):
    """At first a target equals its network, which would hide a mix-up of the two."""
    for role in ("target_actor", "target_critic"):
        for parameter in weights(agent)[role]:
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    return agent


def assert_same_weights(first, second):
    """Adam divides by the gradient's size, which magnifies rounding for the rare weight whose gradient is about 0."""
    for role, values in weights(first).items():
        for a, b in zip(values, weights(second)[role], strict=True):
            assert ((a - b).abs() > 2e-6).float().mean() < 2e-3, role


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(name, {}) for name in SCRIPTS]
    + [(name, SMALL) for name in SCRIPTS]
    + [
        (name, SMALL | {"importance_sampling": weighted} | more)
        for name in ("sd2", "sd3")
        for weighted in (False, True)
        for more in ({"beta": 20}, {"beta": 0}, {"beta": 500}, {"policy_noise": 0}, {"policy_noise": 1, "beta": 5})
    ]
    + [
        ("sd3", SMALL | {"hidden_sizes": (64,)}),
        ("sd3", SMALL | {"hidden_sizes": (64, 64, 64)}),
        ("sd2", SMALL | {"operator": "logsumexp", "beta": 5}),
        ("td3", SMALL | {"policy_frequency": 3}),
        ("sac", SMALL | {"autotune": False, "alpha": 0.7}),
    ],
)
def test_update_equals_the_plain_transcription(algorithm, settings):
    agent = with_distinct_targets(make_agent(algorithm, **settings))
    plain = plain_twin(algorithm, agent)
    (losses, targets), (plain_losses, plain_targets) = run_updates(agent), run_updates(plain)

    assert_close(targets, plain_targets, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(losses, plain_losses, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
        assert ("actor_loss" in ours) == ("actor_loss" in theirs)
    assert_same_weights(agent, plain)
    if algorithm == "sac":
        assert_close(agent.temperature.log_alpha, plain.log_alpha)


def test_exploration_equals_the_plain_transcription(name):
    agent = make_agent(name, **SMALL)
    plain, states = plain_twin(name, agent), 5 * torch.randn(40, 5)
    with fixed_noise():
        ours = [agent.act(state, explore=True) for state in states]
    with fixed_noise():
        assert_close(ours, [plain.explore(state) for state in states])


def test_sd3_follows_the_pair_that_expects_more_and_the_first_on_a_tie():
    agent, state = make_agent("sd3", **SMALL).requires_grad_(False), torch.randn(5)
    for q1, q2, chosen in [(2.0, 1.0, 0), (1.0, 2.0, 1), (1.0, 1.0, 0)]:
        for critic, q in zip(agent.critics, (q1, q2), strict=True):
            critic.net[-1].weight.zero_(), critic.net[-1].bias.fill_(q)
        assert_close(agent.act(state), agent.actors[chosen](state))
        assert agent.value(state) == max(q1, q2)


@pytest.mark.parametrize(
    ("general", "settings", "special"),
    [("td3k", {"num_noise_samples": 1}, "td3"), ("sd2", {"policy_noise": 0}, "ddpg")],
)
def test_special_cases(general, settings, special):
    first, second = make_agent(general, **SMALL, **settings), make_agent(special, **SMALL)
    assert_close(run_updates(first), run_updates(second))
    assert_same_weights(first, second)


def test_td3k_takes_the_minimum_of_means_and_sd3_the_mean_of_minima():
    """With critics a and -a around a centre of 0, the means are about 0 and each minimum is -|a|."""
    targets = {}
    for name, more in [("td3k", {}), ("sd3", {"beta": 0})]:
        agent = make_agent(name, action_size=1, hidden_sizes=(4, 4), gamma=1, **more)
        for parameter in weights(agent)["target_actor"] + weights(agent)["target_critic"]:
            parameter.zero_()
        for critic, sign in zip(agent.target_critics, (1, -1), strict=True):
            first, _, second, _, head = critic.net.requires_grad_(False)
            first.weight[0, -1], first.bias[0], second.weight[0, 0] = 1, 1, 1  # a + 1
            head.weight[0, 0], head.bias[0] = sign, -sign
        targets[name] = run_updates(agent, 1, (5, 1))[1][0]
    with fixed_noise():
        actions = (0.2 * torch.randn(100, 50)).clamp(-0.5, 0.5)
    *_, rewards, terminated = Batches(5, 1).sample(100)
    assert_close(targets["td3k"], rewards - (1 - terminated) * actions.mean(dim=1).abs())
    assert_close(targets["sd3"], rewards - (1 - terminated) * actions.abs().mean(dim=1))


def test_logsumexp_of_a_constant_adds_the_log_volume():
    agent = make_agent("sd2", operator="logsumexp", beta=5, gamma=1, **SMALL)
    head = agent.target_critic.net[-1].requires_grad_(False)
    head.weight.zero_(), head.bias.fill_(7)
    *_, rewards, terminated = Batches().sample(24)
    assert_close(run_updates(agent, 1)[1][0], rewards + (1 - terminated) * (7 + 3 * math.log(2) / 5))


def test_one_seed_gives_one_initial_actor():
    actors = [networks(make_agent(name, seed=3), "actor")[0].state_dict() for name in SCRIPTS if name != "sac"]
    for actor in actors[1:]:
        assert_close(actor, actors[0], rtol=0, atol=0)


@pytest.mark.parametrize("centre", [0, 3, -12, 40])  # in float32, tanh is ±1 beyond 9
def test_sac_log_density_equals_torch_distributions(centre):
    actor = make_agent("sac", **SMALL).actor
    actor.net = torch.nn.Identity()  # so that a state is the mean and the spread
    mean = centre + torch.randn(200, 3)
    spread = 2 * torch.randn(200, 3)
    with fixed_noise():
        actions, log_pi = actor.sample(torch.cat([mean, spread], dim=1))
    with fixed_noise():
        noise = torch.randn(200, 3)
    normal = Normal(mean.double(), (-5 + 7 * (spread.double().tanh() + 1) / 2).exp())
    tanh = TanhTransform(cache_size=1)
    expected = tanh(normal.loc + normal.scale * noise)
    assert_close(actions, expected.float())
    expected_log_pi = TransformedDistribution(normal, tanh, validate_args=False).log_prob(expected).sum(dim=-1)
    assert_close(log_pi, expected_log_pi.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("spread", "direction"), [(-9, 1), (0.3, -1)])  # log σ = -5 and about -0.5
def test_alpha_moves_toward_the_entropy_target(spread, direction):
    agent = make_agent("sac", **SMALL)
    agent.actor.net[-1].weight.data.zero_(), agent.actor.net[-1].bias.data.copy_(torch.tensor([0] * 3 + [spread] * 3))
    run_updates(agent)
    assert direction * (agent.temperature().item() - 0.2) > 1e-4
