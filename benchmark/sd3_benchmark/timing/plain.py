"""The six algorithms in ordinary PyTorch: the tests' oracle, and the baseline of `sd3-benchmark speed`.

It shares no code with the scripts, on purpose. Adam has its defaults, states are repeated K times, and nothing is
slowed down: the buffer lives on the device, and no loss is read back.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def network(inputs: int, hidden_sizes: Iterable[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [nn.Linear(inputs, size), nn.ReLU()]
        inputs = size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def q_value(critic: nn.Module, states: Tensor, actions: Tensor) -> Tensor:
    return critic(torch.cat([states, actions], dim=-1)).squeeze(-1)


def minimise(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class Buffer:
    def __init__(self, capacity: int, state_size: int, action_size: int, device: str) -> None:
        shapes = [(state_size,), (action_size,), (state_size,), (), ()]
        self.columns = [torch.empty(capacity, *shape, device=device) for shape in shapes]
        self.capacity = capacity
        self.device = device
        self.steps = 0

    def add(self, *transition: Any) -> None:
        for column, value in zip(self.columns, transition, strict=True):
            column[self.steps % self.capacity] = torch.as_tensor(value, dtype=torch.float32)
        self.steps += 1

    def sample(self, batch_size: int) -> list[Tensor]:
        indices = torch.randint(min(self.steps, self.capacity), (batch_size,), device=self.device)
        return [column[indices] for column in self.columns]


class PlainAgent:
    def __init__(self, algorithm: str, args: Any, state_size: int, action_size: int, device: str = "cpu") -> None:
        self.algorithm = algorithm
        self.args = args
        self.action_size = action_size
        self.updates = 0
        outputs = 2 * action_size if algorithm == "sac" else action_size
        actors = 2 if algorithm == "sd3" else 1
        critics = 1 if algorithm in ("ddpg", "sd2") else 2
        self.actors = [network(state_size, args.hidden_sizes, outputs).to(device) for _ in range(actors)]
        self.critics = [network(state_size + action_size, args.hidden_sizes, 1).to(device) for _ in range(critics)]
        self.target_actors = [] if algorithm == "sac" else copy.deepcopy(self.actors)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_optimizers = [torch.optim.Adam(actor.parameters(), args.learning_rate) for actor in self.actors]
        groups = [[critic] for critic in self.critics] if algorithm == "sd3" else [self.critics]
        self.critic_optimizers = [torch.optim.Adam(nn.ModuleList(g).parameters(), args.learning_rate) for g in groups]
        if algorithm == "sac":
            self.log_alpha = torch.tensor(math.log(args.alpha), device=device, requires_grad=True)
            self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.learning_rate)

    def sample_policy(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.actors[0](states).chunk(2, dim=-1)
        std = (-5 + 7 * (spread.tanh() + 1) / 2).exp()
        u = mean + std * torch.randn_like(mean)
        log_normal = torch.distributions.Normal(mean, std, validate_args=False).log_prob(u)
        log_slope = torch.distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())
        return u.tanh(), (log_normal - log_slope).sum(dim=-1)

    @torch.no_grad()
    def explore(self, state: Tensor) -> Tensor:
        if self.algorithm == "sac":
            return self.sample_policy(state)[0]
        action = self.actors[0](state).tanh()
        if self.algorithm == "sd3":
            other = self.actors[1](state).tanh()
            if q_value(self.critics[0], state, action) < q_value(self.critics[1], state, other):
                action = other
        return (action + self.args.exploration_noise * torch.randn_like(action)).clamp(-1, 1)

    @torch.no_grad()
    def next_value(self, states: Tensor, pair: int) -> Tensor:
        """T(s′)."""
        args = self.args
        if self.algorithm == "ddpg":
            return q_value(self.target_critics[0], states, self.target_actors[0](states).tanh())
        if self.algorithm == "sac":
            actions, log_pi = self.sample_policy(states)
            q1, q2 = (q_value(critic, states, actions) for critic in self.target_critics)
            return torch.min(q1, q2) - self.log_alpha.exp() * log_pi

        k = 1 if self.algorithm == "td3" else args.num_noise_samples
        shape = (len(states), k, self.action_size)
        repeated = states[:, None].repeat(1, k, 1)
        if self.algorithm == "sd2" and args.operator == "logsumexp":
            q = q_value(self.target_critics[0], repeated, 2 * torch.rand(shape, device=states.device) - 1)
            return (torch.logsumexp(args.beta * q, dim=1) - math.log(k) + self.action_size * math.log(2)) / args.beta

        noise = (args.policy_noise * torch.randn(shape, device=states.device)).clamp(-args.noise_clip, args.noise_clip)
        actions = (self.target_actors[pair](states).tanh()[:, None] + noise).clamp(-1, 1)
        values = [q_value(critic, repeated, actions) for critic in self.target_critics]
        if self.algorithm in ("td3", "td3k"):
            return torch.min(values[0].mean(dim=1), values[1].mean(dim=1))

        q = torch.min(values[0], values[1]) if self.algorithm == "sd3" else values[0]
        log_weights = args.beta * (q - q.max(dim=1, keepdim=True).values)
        if args.importance_sampling and args.policy_noise > 0:
            variance = args.policy_noise**2
            log_weights -= (-(noise**2) / (2 * variance) - math.log(2 * math.pi * variance) / 2).sum(dim=2)
        weights = (log_weights - log_weights.max(dim=1, keepdim=True).values).exp()
        return (weights * q).sum(dim=1) / weights.sum(dim=1)

    def update(self, buffer: Any) -> dict[str, Tensor]:
        args = self.args
        losses: dict[str, Tensor] = {}
        self.updates += 1
        for pair, actor in enumerate(self.actors):
            trained = [pair] if self.algorithm == "sd3" else range(len(self.critics))
            states, actions, next_states, rewards, terminated = buffer.sample(args.batch_size)
            y = rewards + args.gamma * (1 - terminated) * self.next_value(next_states, pair)
            errors = {f"qf{i + 1}_loss": F.mse_loss(q_value(self.critics[i], states, actions), y) for i in trained}
            minimise(self.critic_optimizers[pair], sum(errors.values()))  # type: ignore[arg-type]
            losses |= errors
            if self.algorithm in ("td3", "td3k") and self.updates % args.policy_frequency:
                break

            if self.algorithm == "sac":
                actions, log_pi = self.sample_policy(states)
                q1, q2 = (q_value(critic, states, actions) for critic in self.critics)
                loss = (self.log_alpha.exp().detach() * log_pi - torch.min(q1, q2)).mean()
            else:
                loss = -q_value(self.critics[pair], states, actor(states).tanh()).mean()
            losses["actor2_loss" if pair else "actor_loss"] = minimise(self.actor_optimizers[pair], loss)
            if self.algorithm == "sac" and args.autotune:
                loss = (-self.log_alpha.exp() * (log_pi.detach() - self.action_size)).mean()
                losses["alpha_loss"] = minimise(self.alpha_optimizer, loss)

            followers = [(self.target_critics[i], self.critics[i]) for i in trained]
            followers += [(self.target_actors[pair], actor)] if self.target_actors else []
            for target, source in followers:
                for old, new in zip(target.parameters(), source.parameters(), strict=True):
                    old.data.copy_(args.tau * new.data + (1 - args.tau) * old.data)
        return losses


def train(algorithm: str, args: Any, env: gym.Env) -> None:
    """Train on an environment with flat observations and actions in [-1, 1]."""
    sizes = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
    device = "cuda" if args.cuda else "cpu"
    torch.manual_seed(args.seed)
    agent = PlainAgent(algorithm, args, *sizes, device)
    buffer = Buffer(args.buffer_size, *sizes, device)
    state, _ = env.reset(seed=args.seed)
    for step in range(args.total_timesteps):
        if step < args.learning_starts:
            action = env.action_space.sample()
        else:
            action = agent.explore(torch.as_tensor(state, device=device)).cpu().numpy()
        next_state, reward, terminated, truncated, _ = env.step(action)
        buffer.add(state, action, next_state, reward, float(terminated))
        state = env.reset()[0] if terminated or truncated else next_state
        if step >= args.learning_starts:
            agent.update(buffer)
