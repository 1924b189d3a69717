"""TD3: Twin Delayed Deep Deterministic Policy Gradient (Fujimoto, van Hoof and Meger, ICML 2018).

One actor and two critics. The critics' target adds clipped noise to the target actor's action, and takes the smaller of
the two target critics' values of it. The actor climbs the first critic, and it and the targets move every second step.

    python td3_continuous.py --env-id Hopper-v4

This file runs alone. With sd3-rl installed it also resumes after a crash, and is much faster, equal up to rounding.
"""

import copy
import json
import random
import re
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from secrets import token_hex
from time import monotonic
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()  # read now, so that the run folder records the code that really ran

try:
    from sd3_extras.training import Extras
except ModuleNotFoundError:  # sd3-rl isn't installed, and this file runs alone
    Extras = None  # type: ignore[misc]

# --- settings ---
Scale = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(gt=0, le=1)]
Sizes = tuple[PositiveInt, ...]
# For tyro: a flag of one word, which is parsed as JSON. The last two arguments only serve --help.
JSON = PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(*words), bool, list)


@dataclass
class Args:
    """Train TD3. A setting left at None takes the SD3 paper's value for the environment, which the run prints."""

    policy_noise: Scale = 0.2  # the standard deviation σ̄ of the noise on the target's actions
    noise_clip: Scale = 0.5  # the bound c on that noise
    policy_frequency: PositiveInt = 2  # updates of the critics for each of the actor and the targets
    exploration_noise: Scale | None = None  # the standard deviation σ of the noise on actions taken, in [-1, 1]
    hidden_sizes: Sizes | None = None  # the hidden layers of every network
    batch_size: PositiveInt | None = None  # transitions per update
    learning_rate: Rate | None = None  # Adam's step size

    gamma: Annotated[float, Field(ge=0, le=1)] = 0.99  # the discount factor γ
    tau: Rate = 0.005  # the rate τ at which target networks follow
    learning_starts: NonNegativeInt = 10_000  # steps of uniform random actions before the first update
    buffer_size: PositiveInt = 1_000_000  # transitions that the replay buffer holds

    env_id: str = "Hopper-v4"  # the gymnasium environment; MODULE:ID imports MODULE first
    env_kwargs: Annotated[dict, JSON] = field(default_factory=dict)  # keyword arguments for gymnasium.make
    seed: NonNegativeInt = 0  # the seed of the networks, the noise and the environment
    total_timesteps: PositiveInt = 1_000_000  # environment steps in all; raise it to extend a finished run
    eval_frequency: PositiveInt = 5_000  # steps between evaluations
    eval_episodes: PositiveInt = 10  # episodes per evaluation

    exp_name: str = SCRIPT.stem  # the name of this experiment
    run_dir: Path | None = None  # the run folder to start or resume; None makes a new one under runs/
    cuda: bool = True  # use a GPU if there is one
    threads: PositiveInt = 1  # CPU threads for PyTorch
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "sd3-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user

    checkpoint_minutes: Scale = 5.0  # with sd3-rl installed: minutes between checkpoints
    snapshot_frequency: NonNegativeInt = 0  # with sd3-rl installed: steps between copies of the weights; 0 keeps none
    speedups: Literal["auto", "on", "off"] = "auto"  # with sd3-rl installed: on is fastest, but may freeze an edit


# The SD3 paper's Table 1: the usual values, and the environments that depart from them.
PAPER = {
    "exploration_noise": 0.1,
    "hidden_sizes": (400, 300),
    "batch_size": 100,
    "learning_rate": 1e-3,
}
PAPER_BY_ENVIRONMENT: dict = {
    "Humanoid": {"hidden_sizes": (256, 256), "batch_size": 256, "learning_rate": 3e-4},
    "MoveCar": {"exploration_noise": 0.5},
}


# --- the algorithm ---
def mlp(*sizes: int) -> nn.Sequential:
    layers = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Actor(nn.Module):
    def __init__(self, state_size: int, action_size: int, hidden_sizes: Sizes) -> None:
        super().__init__()
        self.net = mlp(state_size, *hidden_sizes, action_size)

    def forward(self, states: Tensor) -> Tensor:
        return self.net(states).tanh()


class Critic(nn.Module):
    def __init__(self, state_size: int, action_size: int, hidden_sizes: Sizes) -> None:
        super().__init__()
        self.net = mlp(state_size + action_size, *hidden_sizes, 1)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.net(torch.cat([states, actions], dim=-1)).squeeze(-1)


class Agent(nn.Module):
    def __init__(self, args: Args, state_size: int, action_size: int) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(state_size, action_size, args.hidden_sizes)
        self.critics = nn.ModuleList(Critic(state_size, action_size, args.hidden_sizes) for _ in range(2))
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_optimizer = Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = Adam(self.critics.parameters(), args.learning_rate, fused=True)
        self.updates = 0

    @torch.no_grad()
    def act(self, states: Tensor, explore: bool = False) -> Tensor:
        actions = self.actor(states)
        if explore:
            actions = actions + self.args.exploration_noise * torch.randn_like(actions)
        return actions.clamp(-1, 1)

    def value(self, states: Tensor) -> Tensor:
        """What the first critic expects of that action. Only the analyses use it."""
        return self.critics[0](states, self.actor(states))

    @torch.no_grad()
    def target_value(self, next_states: Tensor) -> Tensor:
        """T(s′): the smaller target critic's value of one action near the target actor's."""
        args = self.args
        centres = self.target_actor(next_states)

        # â = clip(π̄(s′) + clip(ε, -c, c), -1, 1), with ε ~ N(0, σ̄²)
        noise = args.policy_noise * torch.randn_like(centres)
        noise = noise.clamp(-args.noise_clip, args.noise_clip)
        actions = (centres + noise).clamp(-1, 1)

        # T(s′) = min(Q̄₁(s′, â), Q̄₂(s′, â))
        q1, q2 = (critic(next_states, actions) for critic in self.target_critics)
        return torch.minimum(q1, q2)

    def update(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        """Count here and leave the tensors to `learn`, which --speedups can then replay without freezing the count."""
        self.updates += 1
        return self.learn(buffer, move_actor=self.updates % self.args.policy_frequency == 0)

    def learn(self, buffer: ReplayBuffer, move_actor: bool) -> dict[str, Tensor]:
        """One step for the critics and, when it is their turn, for the actor and the targets.

        The scalar tensors that it returns go to losses/.
        """
        args = self.args
        batch = buffer.sample(args.batch_size)

        # Both critics move toward y = r + γ (1 - terminated) T(s′).
        next_value = self.target_value(batch.next_states)
        y = batch.rewards + args.gamma * (1 - batch.terminated) * next_value
        q1, q2 = (critic(batch.states, batch.actions) for critic in self.critics)
        loss1 = F.mse_loss(q1, y)
        loss2 = F.mse_loss(q2, y)
        descend(self.critic_optimizer, loss1 + loss2)
        logs = {"qf1_values": q1.mean(), "qf2_values": q2.mean(), "qf1_loss": loss1, "qf2_loss": loss2}
        logs["qf_loss"] = (loss1 + loss2) / 2

        if move_actor:
            # The actor climbs the first critic.
            actor_loss = -self.critics[0](batch.states, self.actor(batch.states)).mean()
            descend(self.actor_optimizer, actor_loss)
            logs["actor_loss"] = actor_loss

            # The targets follow slowly.
            polyak(self.target_critics, self.critics, args.tau)
            polyak(self.target_actor, self.actor, args.tau)
        return logs


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """Take one step down the loss, computing gradients for this optimizer's parameters alone."""
    optimizer.zero_grad()
    loss.backward(inputs=[parameter for group in optimizer.param_groups for parameter in group["params"]])
    optimizer.step()


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, tau: float) -> None:
    """θ̄ ← τ θ + (1 - τ) θ̄"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)
    for old, new in zip(target.buffers(), source.buffers(), strict=True):  # such as running statistics
        old.copy_(new)


# --- training ---
def train(args: Args) -> Path:
    """Train, or resume the run in args.run_dir, and return the run folder."""
    args = resolve(args)
    device = "cuda" if args.cuda else "cpu"
    with ExitStack() as stack:
        # sd3-rl, if it is installed, tries this file's make_env and refuses what can't work.
        extras = stack.enter_context(Extras(args, globals())) if Extras else None
        if extras and extras.finished:
            return args.run_dir

        torch.set_num_threads(args.threads)
        seed_everything(args.seed)
        env = stack.enter_context(make_env(args))
        (state_size,) = env.observation_space.shape
        (action_size,) = env.action_space.shape
        torch.manual_seed(args.seed)  # so that the networks depend on the seed alone
        agent = Agent(args, state_size, action_size).to(device)
        buffer = ReplayBuffer(args.buffer_size, state_size, action_size, device)

        start = 0
        if extras:
            start = extras.resume(agent, buffer, env)  # a checkpoint holds what is kept on these, and no local variable
            extras.speed_up(agent)
        logger = Logger(args, start, extras, stack)
        if not extras or extras.evaluation_due:
            logger.evaluation(start, evaluate(agent, args, device))

        episode_over = True
        losses = {}
        for step in tqdm(range(start + 1, args.total_timesteps + 1), disable=None):
            if episode_over:  # each episode has a seed of its own, so that resuming needs no random state
                seed = random.Random(f"{args.seed} {step}").getrandbits(31)
                seed_everything(seed)
                state, _ = env.reset(seed=seed)

            if step <= args.learning_starts:
                action = (2 * torch.rand(action_size) - 1).numpy()
            else:
                action = agent.act(torch.as_tensor(state, device=device), explore=True).cpu().numpy()
            next_state, reward, terminated, truncated, info = env.step(action)
            episode_over = terminated or truncated
            buffer.add(state, action, next_state, reward, terminated)
            state = next_state

            if step > args.learning_starts:
                for name, value in agent.update(buffer).items():
                    losses[f"losses/{name}"] = finite(value.item(), "a loss")

            if step % 100 == 0:
                logger.scalars(step, losses | {"charts/SPS": step / (monotonic() - logger.origin)})
            if episode_over:
                episode = {"charts/episodic_return": info["return"], "charts/episodic_length": info["length"]}
                logger.scalars(step, episode)
            if step % args.eval_frequency == 0 and step < args.total_timesteps:
                logger.evaluation(step, evaluate(agent, args, device))
            if extras:
                extras.checkpoint_if_due(step, episode_over, logger.writer)

        infos = evaluate(agent, args, device)
        if not extras:
            torch.save(agent.cpu().state_dict(), args.run_dir / "model.pt")
        logger.evaluation(args.total_timesteps, infos)  # last, as it marks the run finished
    return args.run_dir


def evaluate(agent: Agent, args: Args, device: str) -> list:
    """Each episode's last `info`, played without noise on a new environment. Training is left as it was."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    in_training_mode = [module for module in agent.modules() if module.training]
    agent.eval()

    seed = (args.seed + 100) % 2**31
    infos = []
    with torch.random.fork_rng([0] if args.cuda else []):
        seed_everything(seed)
        env = make_env(args)
        if env.has_wrapper_attr("obs_rms"):
            raise RunError("NormalizeObservation would start afresh in each evaluation. See docs/recipes.md of sd3-rl.")
        for episode in range(args.eval_episodes):
            state, _ = env.reset(seed=None if episode else seed)
            terminated = truncated = False
            while not (terminated or truncated):
                action = agent.act(torch.as_tensor(state, device=device)).cpu().numpy()
                state, _, terminated, truncated, info = env.step(action)
            infos.append(info)
        env.close()

    for module in in_training_mode:
        module.training = True
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return infos


class Batch(NamedTuple):
    states: Tensor
    actions: Tensor
    next_states: Tensor
    rewards: Tensor
    terminated: Tensor


class ReplayBuffer:
    """A ring of rows (s, a, s′, r, terminated) on the training device. A CPU pays only for the rows in use."""

    def __init__(self, capacity: int, state_size: int, action_size: int, device: str) -> None:
        self.widths = [state_size, action_size, state_size, 1, 1]
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.steps = 0  # transitions ever added
        self.size = torch.tensor(0, device=device)  # rows in use, as a tensor so that a CUDA graph sees it grow

    def add(self, *transition: Any) -> None:
        """Store a state, action, next state, reward and whether the episode terminated, in that order."""
        self.rows[self.steps % len(self.rows)] = torch.from_numpy(np.hstack(transition))
        self.steps += 1
        self.size.fill_(min(self.steps, len(self.rows)))

    def sample(self, batch_size: int) -> Batch:
        indices = torch.randint(2**62, (batch_size,), device=self.rows.device) % self.size  # randint takes no tensor
        states, actions, next_states, rewards, terminated = self.rows[indices].split(self.widths, dim=1)
        return Batch(states, actions, next_states, rewards[:, 0], terminated[:, 0])


def make_env(args: Args) -> gym.Env:
    """The environment as the agent sees it: flat float32 observations, and flat actions in [-1, 1]."""
    env_id = re.sub("^MoveCar-", "movecar_env:MoveCar-", args.env_id)
    env: gym.Env = Monitor(gym.make(env_id, **copy.deepcopy(args.env_kwargs)))
    box: Any = env.action_space
    continuous = isinstance(box, Box) and box.dtype.kind == "f"
    if not continuous or np.abs([box.low, box.high]).max() >= 1e35:  # float32's maximum often stands for infinity
        raise RunError(f"{args.env_id} acts in {box}. Use an environment whose actions are a Box of bounded floats.")
    low, high = np.array([box.low, box.high], float)

    def scale(action: np.ndarray) -> np.ndarray:
        scaled = (high + low) / 2 + (high - low) / 2 * action.reshape(box.shape)
        return np.asarray(scaled.clip(low, high), box.dtype)

    env = gym.wrappers.FlattenObservation(env)
    env = gym.wrappers.TransformObservation(env, lambda state: finite(np.float32(state), "an observation"), None)
    return gym.wrappers.TransformAction(env, scale, Box(-1, 1, (low.size,)))


class Monitor(gym.Wrapper):
    """Adds the episode's return and length so far to `info`, before any other wrapper can change the rewards."""

    def reset(self, **options: Any) -> tuple:
        self.total = 0.0
        self.length = 0
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> tuple:
        state, reward, terminated, truncated, info = self.env.step(action)
        reward = finite(np.asarray(reward, float).item(), "a reward")
        self.total += reward
        self.length += 1
        if self.length > 10_000 and not self.spec.max_episode_steps:
            raise RunError("""Episodes don't end. Start a new run with --env-kwargs '{"max_episode_steps": 1000}'""")
        return state, reward, terminated, truncated, info | {"return": self.total, "length": self.length}


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


# --- checks and logs ---
class RunError(Exception):
    """A run can't start or go on, for a reason that its user can fix."""


def finite(values: Any, what: str) -> Any:
    if not np.isfinite(values).all():
        raise RunError(f"NaN or infinity in {what}.")
    return values


def resolve(args: Args) -> Args:
    """Fill in what was left at None: the paper's values for the environment, and a new run folder."""
    environment = re.sub(r"^.*:|-v\d+$", "", args.env_id)
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{token_hex(4)}")
    defaults = PAPER | PAPER_BY_ENVIRONMENT.get(environment, {})
    missing = {key: value for key, value in defaults.items() if getattr(args, key) is None}
    run_dir = Path(args.run_dir or f"runs/{name}")
    return replace(args, **missing, run_dir=run_dir, cuda=args.cuda and torch.cuda.is_available())


class Logger:
    """Writes evaluations to the run folder, and scalars to TensorBoard and, with --track, to wandb."""

    def __init__(self, args: Args, start: int, extras: Any, stack: ExitStack) -> None:
        self.folder = args.run_dir
        self.wandb = None if extras else start_alone(args, stack)  # sd3-rl sends TensorBoard's scalars on by itself
        self.writer = stack.enter_context(SummaryWriter(self.folder, purge_step=start + 1))
        self.origin = extras.origin if extras else monotonic()  # when training began, had it never stopped

    def scalars(self, step: int, scalars: dict) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def evaluation(self, step: int, infos: list) -> None:
        mean = np.mean([info["return"] for info in infos])
        tqdm.write(f"step {step}: evaluation return {mean:.1f}")
        self.scalars(step, {"eval/episodic_return": mean})
        with (self.folder / "timing.csv").open("a") as file:
            file.write(f"{step},{monotonic() - self.origin:.2f}\n")
        with (self.folder / "eval.csv").open("a") as file:
            for episode, info in enumerate(infos):
                file.write(f"{step},{episode},{info['return']},{info['length']}\n")


def start_alone(args: Args, stack: ExitStack) -> Any:
    """Without sd3-rl, which does this and more: make a new run folder, and return a wandb run if there is to be one."""
    folder = args.run_dir
    if any(folder.glob("*")):
        raise RunError(f"{folder} isn't empty. To resume a run, install sd3-rl.")
    print(f"{args}\nTraining in {folder}, without the checks, checkpoints and speed-ups of sd3-rl.")
    config = asdict(args) | {"format_version": 1, "algorithm": SCRIPT.stem.removesuffix("_continuous")}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, default=str))
    (folder / "eval.csv").write_text("step,episode,return,length\n")
    (folder / "timing.csv").write_text("step,seconds\n")
    (folder / SCRIPT.name).write_bytes(SOURCE)
    if args.track:
        import wandb

        del config["env_kwargs"]  # it may hold a secret, and so may the command line in wandb's metadata
        settings = {"x_disable_meta": True}
        run = wandb.init(args.wandb_entity, args.wandb_project_name, name=folder.name, config=config, settings=settings)
        return stack.enter_context(run)


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # for β in --help, on any terminal
    try:
        train(tyro.cli(Args))
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
