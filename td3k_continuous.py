"""TD3-K: TD3 with K sampled actions in its target (Pan, Cai and Huang, NeurIPS 2020, Appendix E.2).

One actor and two critics. Each target critic averages its values of K actions around the target actor's choice, and the
target is the smaller average. It shows how much of SD3's gain over TD3 comes from the samples rather than the softmax.

    python td3k_continuous.py --env-id Hopper-v4
"""

import copy
import difflib
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import Annotated, Any, get_args

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- shared: settings ---
SCRIPT = Path(__file__).absolute()
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
Whole = Annotated[int, "0 or more", lambda x: 0 <= x < 2**63]
Count = Annotated[int, "1 or more", lambda x: 1 <= x < 2**63]
Sizes = Annotated[tuple[int, ...], "one or more positive sizes", lambda x: min(x, default=0) > 0]
Scale = Annotated[float, "finite and 0 or more", lambda x: 0 <= x < np.inf]
Rate = Annotated[float, "above 0 and at most 1", lambda x: 0 < x <= 1]
JSON = tyro.constructors.PrimitiveConstructorSpec(1, "JSON", lambda x: json.loads(x[0]), bool, lambda x: [str(x)])


class RunError(Exception):
    """A run can't start or go on, for a reason that its user can mend."""


@dataclass
class RunArgs:
    env_id: str = "Hopper-v4"  # the gymnasium environment; MODULE:ID imports MODULE first
    env_kwargs: Annotated[dict[str, Any], JSON] = field(default_factory=dict)  # keyword arguments for gymnasium.make
    seed: Whole = 0  # the seed of the networks, the noise and the environment
    exp_name: str = SCRIPT.stem  # the name of this experiment
    total_timesteps: Count = 1_000_000  # environment steps in all; raise it to extend a finished run
    learning_starts: Whole = 10_000  # steps of uniform random actions before the first update
    buffer_size: Count = 1_000_000  # transitions that the replay buffer holds
    gamma: Annotated[float, "between 0 and 1", lambda x: 0 <= x <= 1] = 0.99  # the discount factor γ
    tau: Rate = 0.005  # the rate τ at which target networks follow
    eval_frequency: Count = 5_000  # steps between evaluations
    eval_episodes: Count = 10  # episodes per evaluation
    run_dir: Path | None = None  # the run folder to start or resume; None makes a new one under runs/
    checkpoint_minutes: Scale = 5.0  # minutes between checkpoints
    snapshot_frequency: Whole = 0  # steps between copies of the weights in snapshots/; 0 keeps none
    cuda: bool = True  # use a GPU if there is one
    threads: Count = 1  # CPU threads for PyTorch
    track: bool = False  # send the settings, the scalars and this script to Weights & Biases
    wandb_project_name: str = "sd3-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user


def preset(default: Any, **by_environment: Any) -> Any:
    return field(default=None, metadata={"": default, **by_environment})


def resolve(args: "Args") -> "Args":
    """Fill in the presets that go by the environment's name, and check every setting against its annotation."""
    args = replace(args, cuda=args.cuda and torch.cuda.is_available())
    for flag in fields(args):
        if (value := getattr(args, flag.name)) is None and flag.metadata:
            value = flag.metadata.get(re.sub(r"^.*:|-v\d+$", "", args.env_id), flag.metadata[""])
        match get_args(flag.type):
            case (kind, str(rule), holds):
                if not holds(value):
                    raise RunError(f"--{flag.name.replace('_', '-')} must be {rule}, not {value}.")
                value = kind(value)
        setattr(args, flag.name, value)
    return args


# --- shared: environment and replay buffer ---
def make_env(args: "Args") -> gym.Env:
    """The environment as the agent sees it: flat float32 observations, and flat actions in [-1, 1]."""
    sys.path += [""] if ":" in args.env_id and "" not in sys.path else []  # MODULE may lie in the working folder
    try:
        env = gym.make(re.sub("^MoveCar-", "movecar_env:MoveCar-", args.env_id), **copy.deepcopy(args.env_kwargs))
    except (gym.error.Error, AssertionError, ImportError, TypeError, ValueError) as error:
        working = [name for name, spec in gym.registry.items() if isinstance(spec.entry_point, str)] + ["MoveCar-v0"]
        near = [] if args.env_id in working else difflib.get_close_matches(args.env_id, set(working), 2, cutoff=0.75)
        hint = f"Use {' or '.join(near)}." if near else "Check --env-id and --env-kwargs."
        hint = "Copy movecar_env.py beside this script." if "named 'movecar_env'" in str(error) else hint
        raise RunError(f"Can't make {args.env_id}: {error}\n{hint}") from error
    seen, box = env.observation_space, env.action_space
    if not (isinstance(box, gym.spaces.Box) and box.is_bounded() and box.dtype in (np.float32, np.float64)):
        raise RunError(f"{args.env_id} acts in {box}. Use an environment whose actions are a Box of bounded floats.")
    if not seen.is_np_flattenable or (len(seen.shape or ()) == 3 and seen.dtype == np.uint8):
        raise RunError(f"{args.env_id} observes {seen}. Wrap it to give vectors, not images or data of varying size.")
    centre, radius = (box.high.astype(float) + box.low) / 2, (box.high.astype(float) - box.low) / 2
    flat, unit = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),)), gym.spaces.Box(-1, 1, (box.low.size,))
    env = gym.wrappers.TransformObservation(env, lambda s: np.array(gym.spaces.flatten(seen, s), np.float32), flat)
    env = gym.wrappers.TransformAction(env, lambda a: np.asarray(a.clip(box.low, box.high), box.dtype), None)
    return gym.wrappers.TransformAction(env, lambda a: centre + radius * a.reshape(box.shape), unit)


def finite(values: Any, what: str, step: int) -> Any:
    if not np.isfinite(values).all():
        raise RunError(f"Stopped at step {step}: NaN or infinity in {what}.")
    return values


def play(env: gym.Env, policy: Callable, seed: int | None, steps: Iterable[int]) -> Iterator[tuple[Tensor, Any]]:
    """Play an episode while `steps` last. Yield each transition, and with the last one the return and the length."""
    state, episode_return = env.reset(seed=seed)[0], 0.0
    for length, step in enumerate(steps, 1):
        action = policy(finite(state, "an observation", step))
        next_state, reward, terminated, truncated, _ = env.step(action)
        episode_return += (reward := np.asarray(reward, float).item())
        row = np.concatenate([state, action, next_state, [reward, bool(terminated)]], dtype=np.float32)
        state, outcome = next_state, (episode_return, length) if terminated or truncated else None
        yield torch.from_numpy(finite(row, "an observation, action or reward", step)), outcome
        if outcome:
            return
        if length == 10_000 and not (env.spec and env.spec.max_episode_steps):
            raise RunError("""Episodes don't end. Start a new run with --env-kwargs '{"max_episode_steps": 1000}'""")


class ReplayBuffer:
    """A ring of rows (s, a, s′, r, terminated) on the training device. A CPU pays only for the rows in use."""

    def __init__(self, capacity: int, state_size: int, action_size: int, device: str) -> None:
        self.widths = [state_size, action_size, state_size, 1, 1]
        memory = torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().total
        if (need := 4 * capacity * sum(self.widths)) > memory:
            raise RunError(f"Observations of size {state_size} make a {need / 1e9:,.0f} GB buffer. Cut --buffer-size.")
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.steps = 0  # transitions ever added
        self.size = torch.tensor(0, device=device)  # rows in use, as a tensor so that a CUDA graph sees it grow

    def add(self, row: Tensor) -> None:
        self.rows[self.steps % len(self.rows)] = row
        self.steps += 1
        self.size.fill_(min(self.steps, len(self.rows)))

    def sample(self, batch_size: int) -> tuple[Tensor, ...]:
        indices = torch.randint(2**62, (batch_size,), device=self.rows.device) % self.size
        states, actions, next_states, rewards, terminated = self.rows.index_select(0, indices).split(self.widths, 1)
        return states, actions, next_states, rewards[:, 0], terminated[:, 0]


# --- shared: networks and updates ---
class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Give large products to oneDNN, which unlike MKL uses AVX-512 on every CPU that has it."""
        large = AVX512 and x.numel() * self.out_features > 4e6 and x.is_cpu and x.dtype == torch.float32
        return super().forward(x.to_mkldnn()).to_dense() if large else super().forward(x)


def mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*[layer for shape in pairwise(sizes) for layer in (Linear(*shape), nn.ReLU(True))][:-1])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one step down the loss, computing gradients for this optimizer's parameters alone."""
    optimizer.zero_grad()
    loss.backward(inputs=[parameter for group in optimizer.param_groups for parameter in group["params"]])
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def polyak(target: nn.Module, source: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)


def cuda_graph(method: Callable) -> Callable:
    """On a GPU, record a method's kernels at its second call with the same argument objects, and replay them from then
    on. Its Python code no longer runs: if you add a counter, a schedule or a branch on data, drop the decorator."""

    def call(self: "Agent", *inputs: Any, **options: Any) -> Any:
        graphs = vars(self).setdefault("graphs", {}) if self.args.cuda else {}
        if (key := (method, *inputs, *options.items())) not in graphs:
            graphs[key] = None
            return method(self, *inputs, **options)
        if graphs[key] is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs[key] = graph, method(self, *inputs, **options)
        graphs[key][0].replay()
        return graphs[key][1]

    return call


# --- shared: deterministic actor ---
class Actor(nn.Module):
    def __init__(self, state_size: int, action_size: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(state_size, *hidden_sizes, action_size)

    def forward(self, states: Tensor) -> Tensor:
        return self.net(states).tanh()


# --- shared: critic for K actions ---
class Critic(nn.Module):
    def __init__(self, state_size: int, action_size: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(state_size + action_size, *hidden_sizes, 1)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return sweep(self.net, states, actions).squeeze(-1)


def sweep(net: Any, states: Tensor, actions: Tensor) -> Tensor:
    """net(cat([states, actions])), exactly, but faster on a CPU when each state is expanded over K nearby actions.
    Around their mean the first layer and its ReLU are affine, except for the few units that an action switches on or
    off. So the second layer needs 1 + A rows per state instead of K, and a sparse correction for those units."""
    expanded = states.dim() == 3 and states.stride(1) == 0 and actions.shape[1] > 1 + actions.shape[2]
    worthwhile = expanded and states.is_cpu and not torch.is_grad_enabled() and type(net) is nn.Sequential
    layers = [(type(layer), *layer.state_dict()) for layer in net] if worthwhile else []
    if len(layers) < 3 or layers != ([(Linear, "weight", "bias"), (nn.ReLU,)] * len(net))[: len(net)]:
        return net(torch.cat([states, actions], dim=-1))  # any other input or architecture
    first, second, tail, (batch, samples, action_size) = net[0], net[2], net[3:], actions.shape
    centre = actions.mean(dim=1, keepdim=True)
    offsets = F.pad(actions - centre, (1, 0), value=1.0)  # [B, K, 1 + A]; offsets @ affine is the first layer
    at_centre = first(torch.cat([states[:, :1], centre], dim=-1))
    affine = torch.cat([at_centre, first.weight[:, -action_size:].T.expand(batch, -1, -1)], dim=1)
    chunks = [slice(i, i + 1 + 800 // samples) for i in range(0, batch, 1 + 800 // samples)]  # each fits the cache
    if (1 + action_size) / samples + 8 * (offsets[:, :1] @ affine * at_centre < 0).float().mean() > 0.9:
        return torch.cat([net[1:](offsets[chunk] @ affine[chunk]) for chunk in chunks])  # too many switch to gain
    active, fan_out, values = (at_centre > 0).float(), second.weight.T.contiguous(), []
    linear = second(affine * active)
    linear[:, 1:] -= second.bias  # it belongs in the constant row alone
    for chunk in chunks:
        overshoot = (offsets[chunk] @ (affine[chunk] * (1 - 2 * active[chunk]))).numpy().ravel()  # > 0 where switched
        hits = np.flatnonzero((packed := np.packbits(overshoot > 0)) > 0)
        bits = np.flatnonzero(np.unpackbits(packed[hits]).view(bool))
        switched = 8 * hits[bits >> 3] + (bits & 7)  # np.flatnonzero(overshoot > 0), in half the time
        row_starts = np.searchsorted(switched, np.arange(0, len(overshoot), len(fan_out)))
        units, bags, weights = map(torch.from_numpy, (switched % len(fan_out), row_starts, overshoot[switched]))
        correction = F.embedding_bag(units, fan_out, bags, mode="sum", per_sample_weights=weights)
        values.append(tail(correction.unflatten(0, (-1, samples)).baddbmm_(offsets[chunk], linear[chunk])))
    return torch.cat(values)


def sample_actions(states: Tensor, centres: Tensor, args: "Args") -> tuple[Tensor, Tensor, Tensor]:
    """Each state K times, K actions â = clip(centre + clip(ε, -c, c), -1, 1), and log p(â) up to a constant."""
    noise = torch.randn(len(centres), args.num_noise_samples, centres.shape[1], device=centres.device)
    noise = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
    log_p = -0.5 * (noise / (args.policy_noise or 1)).square().sum(dim=-1)
    return states[:, None].expand(-1, args.num_noise_samples, -1), (centres[:, None] + noise).clamp(-1, 1), log_p


# --- the algorithm ---
@dataclass
class Args(RunArgs):
    """Train TD3-K. A default of None is the paper's value for the environment, which the run prints."""

    hidden_sizes: Sizes = preset((400, 300), Humanoid=(256, 256))  # the hidden layers of every network
    batch_size: Count = preset(100, Humanoid=256)  # transitions per update
    learning_rate: Rate = preset(1e-3, Humanoid=3e-4)  # Adam's step size
    exploration_noise: Scale = preset(0.1, MoveCar=0.5)  # the standard deviation σ of the noise on actions taken
    policy_noise: Scale = 0.2  # the standard deviation σ̄ of the noise on the target's actions
    noise_clip: Scale = 0.5  # the bound c on that noise
    num_noise_samples: Count = 50  # the number K of actions in the target
    policy_frequency: Count = 2  # critic steps for each step of the actor and the targets


class Agent(nn.Module):
    def __init__(self, args: Args, state_size: int, action_size: int) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(state_size, action_size, args.hidden_sizes)
        self.critics = nn.ModuleList(Critic(state_size, action_size, args.hidden_sizes) for _ in range(2))
        self.target_actor, self.target_critics = copy.deepcopy(self.actor), copy.deepcopy(self.critics)
        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True, capturable=args.cuda)
        self.optimizers = {net: adam(net.parameters()) for net in [self.actor, self.critics]}

    @cuda_graph
    def act(self, states: Tensor, explore: bool = False) -> Tensor:
        actions = self.actor(states)
        return (actions + self.args.exploration_noise * torch.randn_like(actions)).clamp(-1, 1) if explore else actions

    def value(self, states: Tensor) -> Tensor:
        return self.critics[0](states, self.actor(states))

    def update(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        updates = buffer.steps - self.args.learning_starts
        return self.step(buffer, move_actor=updates % self.args.policy_frequency == 0)

    @cuda_graph
    def step(self, buffer: ReplayBuffer, move_actor: bool) -> dict[str, Tensor]:
        args = self.args
        states, actions, next_states, rewards, terminated = buffer.sample(args.batch_size)
        with torch.no_grad():
            next_states, next_actions, _ = sample_actions(next_states, self.target_actor(next_states), args)
            next_q1, next_q2 = (target(next_states, next_actions).mean(dim=-1) for target in self.target_critics)
            y = rewards + args.gamma * (1 - terminated) * torch.minimum(next_q1, next_q2)
        q1, q2 = (critic(states, actions) for critic in self.critics)
        loss1, loss2 = F.mse_loss(q1, y), F.mse_loss(q2, y)
        logs = {"qf1_values": q1.mean(), "qf2_values": q2.mean(), "qf1_loss": loss1, "qf2_loss": loss2}
        logs["qf_loss"] = descend(self.optimizers[self.critics], loss1 + loss2) / 2
        if move_actor:
            logs["actor_loss"] = descend(self.optimizers[self.actor], -self.value(states).mean())
            polyak(self.target_critics, self.critics, args.tau)
            polyak(self.target_actor, self.actor, args.tau)
        return {name: value.detach() for name, value in logs.items()}


# --- shared: run folder and training loop ---
def save(path: Path, content: Any) -> None:
    """Write bytes or tensors so that a crash at any moment leaves either the old file or the new one."""
    path.parent.mkdir(exist_ok=True)
    try:
        with (temporary := path.with_name(f"{path.name}.tmp")).open("wb") as file:
            content = torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, content)
            file.write(content) if isinstance(content, bytes) else torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        temporary.unlink(missing_ok=True)
        raise RunError(f"Can't write {path}: {error}\nIf the disk is full, make room and resume.") from error


def is_finished(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the folder holds this run, finished. Refuse a folder that holds anything but this run."""
    if {path.name for path in folder.glob("*")} <= {".lock", "config.json.tmp"}:
        return False
    try:
        old = json.loads((folder / "config.json").read_bytes())
        config["run_id"], end = old["run_id"], old["total_timesteps"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{folder} holds something that isn't a run. Choose another --run-dir.") from error
    old["total_timesteps"] = max(end, config["total_timesteps"])  # it may grow
    free = r"run_dir|checkpoint_minutes|snapshot_frequency|cuda|threads|track|wandb_.*"
    changed = [key for key in config if old.get(key, config[key]) != config[key] and not re.fullmatch(free, key)]
    if differences := "; ".join(f"{key} {old[key]}, not {config[key]}" for key in changed):
        raise RunError(f"{folder} has {differences}. Keep its settings, or choose another --run-dir.")
    ended = any(f"\n{end}," in path.read_text() for path in folder.glob("eval.csv"))
    finished = ended and end == config["total_timesteps"]
    if not finished and (ended or (folder / "model.pt").exists()) and not (folder / "checkpoint.pt").exists():
        raise RunError(f"{folder} can't go on without its checkpoint.pt. Choose another --run-dir.")
    return finished


def claim(folder: Path, config: dict[str, Any], stack: ExitStack) -> None:
    """Lock the folder until the stack closes, record the settings and the script in it, and start tracking."""
    if config["track"]:
        import wandb

        wandb.login()  # first, so that a missing login leaves no folder behind
    stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    is_finished(folder, config)  # again, now that nobody else can write
    config["versions"] = {m: getattr(sys.modules.get(m), "__version__", None) for m in ("torch", "gymnasium", "mujoco")}
    save(folder / "config.json", json.dumps(config, indent=2).encode())
    if (source := SCRIPT.read_bytes()) not in (copies := [path.read_bytes() for path in folder.glob("*.py")]):
        save(folder / (f"{SCRIPT.stem}.{len(copies) + 1}.py" if copies else SCRIPT.name), source)
    if config["track"]:
        place = {"project": config["wandb_project_name"], "entity": config["wandb_entity"], "id": config["run_id"]}
        run = wandb.init(**place, name=folder.name, config=config, resume="allow", sync_tensorboard=True)
        stack.enter_context(run).save(SCRIPT, SCRIPT.parent, policy="now", glob=False)


class Run:
    """All that changes in training. Checkpoints fall between episodes, so they need no simulator or random state."""

    def __init__(self, args: Args, env: gym.Env, folder: Path) -> None:
        self.args, self.env, self.folder, self.origin = args, env, folder, time.monotonic()
        sizes = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(args.buffer_size, *sizes, device := "cuda" if args.cuda else "cpu")
        torch.manual_seed(args.seed)
        self.agent, self.state = Agent(args, *sizes).to(device), torch.empty(sizes[0], device=device)
        self.tables = {"timing.csv": "step,seconds\n", "eval.csv": "step,episode,return,length\n"}

    @torch.no_grad()
    def policy(self, state: np.ndarray, explore: bool = True) -> np.ndarray:
        if explore and self.buffer.steps < self.args.learning_starts:
            return (2 * torch.rand(self.buffer.widths[1]) - 1).numpy()
        return self.agent.act(self.state.copy_(torch.from_numpy(state)), explore).cpu().numpy()

    def evaluate(self, writer: SummaryWriter) -> None:
        step, seeds = self.buffer.steps, [self.args.seed + 100] + [None] * (self.args.eval_episodes - 1)
        with torch.random.fork_rng(devices=[]), make_env(self.args) as env:
            episodes = (play(env, partial(self.policy, explore=False), seed, repeat(step)) for seed in seeds)
            outcomes = [outcome for episode in episodes for _, outcome in episode if outcome]
        self.tables["eval.csv"] += "".join(f"{step},{i},{total},{n}\n" for i, (total, n) in enumerate(outcomes))
        self.tables["timing.csv"] += f"{step},{time.monotonic() - self.origin:.2f}\n"
        writer.add_scalar("eval/episodic_return", mean := np.mean([total for total, _ in outcomes]), step)
        tqdm.write(f"step {step}: evaluation return {mean:.1f}")
        sys.stdout.flush()
        self.save(writer)

    def save(self, writer: SummaryWriter, checkpoint: bool = False) -> None:
        writer.flush()
        if checkpoint or self.buffer.steps == self.args.total_timesteps:
            rows = torch.from_numpy(self.buffer.rows[: self.buffer.steps].cpu().numpy())  # a slice would save all rows
            state = {"agent": self.agent.state_dict(), "rows": rows, "steps": self.buffer.steps, "tables": self.tables}
            state["optimizers"] = [optimizer.state_dict()["state"] for optimizer in self.agent.optimizers.values()]
            save(self.folder / "checkpoint.pt", state | {"seconds": time.monotonic() - self.origin})
            save(self.folder / "model.pt", state["agent"])
        for name, text in self.tables.items():  # eval.csv comes last: its rows say that a run is finished
            save(self.folder / name, text.encode())

    def load(self) -> None:
        state = torch.load(self.folder / "checkpoint.pt", weights_only=True, mmap=True)
        self.agent.load_state_dict(state["agent"])
        for optimizer, moments in zip(self.agent.optimizers.values(), state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(moments)})
        self.buffer.rows[: len(state["rows"])], self.buffer.steps = state["rows"], state["steps"]
        self.tables, self.origin = state["tables"], time.monotonic() - state["seconds"]

    def learn(self, writer: SummaryWriter, bar: tqdm) -> None:
        args, buffer, saved_at, logs = self.args, self.buffer, time.monotonic(), dict[str, Tensor]()
        while steps := range(buffer.steps + 1, args.total_timesteps + 1):
            torch.manual_seed(seed := np.random.SeedSequence([args.seed, buffer.steps]).generate_state(1).item())
            for step, (row, outcome) in enumerate(play(self.env, self.policy, seed, steps), steps.start):
                buffer.add(row)
                if step > args.learning_starts:
                    logs |= self.agent.update(buffer)
                    finite(torch.stack([*logs.values()]).tolist(), "a loss", step)
                if step % 100 == 0:
                    bar.update(step - bar.n)
                    writer.add_scalar("charts/SPS", step / (time.monotonic() - self.origin), step)
                    for name, value in logs.items():
                        writer.add_scalar(f"losses/{name}", value, step)
                if outcome:
                    bar.set_postfix_str(f"return {outcome[0]:.1f}", refresh=False)
                    writer.add_scalar("charts/episodic_return", outcome[0], step)
                    writer.add_scalar("charts/episodic_length", outcome[1], step)
                if args.snapshot_frequency and step % args.snapshot_frequency == 0:
                    save(self.folder / "snapshots" / f"{step}.pt", self.agent.state_dict())
                if step % args.eval_frequency == 0 or step == args.total_timesteps:
                    self.evaluate(writer)
            if time.monotonic() - saved_at >= 60 * args.checkpoint_minutes:
                self.save(writer, checkpoint=True)
                saved_at = time.monotonic()


def train(args: Args) -> Path:
    """Train, or resume the run in args.run_dir, and return the run folder."""
    args, run_id = resolve(args), os.urandom(4).hex()
    name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{run_id}")
    args.run_dir = folder = Path(args.run_dir or Path("runs", name))
    about = {"format_version": 1, "algorithm": SCRIPT.stem.removesuffix("_continuous"), "run_id": run_id}
    if is_finished(folder, config := json.loads(json.dumps(about | asdict(args), default=str))):
        print(f"{folder} is finished. Raise --total-timesteps to go on.")
        return folder
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    torch.empty(30 << 20, dtype=torch.uint8)  # once this is freed, glibc keeps large blocks instead of refaulting them
    with ExitStack() as stack:
        stack.callback(torch.set_flush_denormal, False)
        run = Run(args, stack.enter_context(make_env(args)), folder)
        with make_env(args) as env:  # a trial episode, so that an unusable environment leaves no folder behind
            list(play(env, partial(run.policy, explore=False), args.seed + 100, repeat(0)))
        claim(folder, config, stack)
        if (folder / "checkpoint.pt").exists():
            run.load()
        print(f"{args}\nTraining from step {run.buffer.steps}. If it stops, resume with --run-dir {folder}", flush=True)
        writer = stack.enter_context(SummaryWriter(folder, purge_step=run.buffer.steps and run.buffer.steps + 1))
        writer.add_text("hyperparameters", f"    {json.dumps(config)}", run.buffer.steps)
        run.evaluate(writer) if run.buffer.steps == 0 else run.save(writer)
        run.learn(writer, stack.enter_context(tqdm(total=args.total_timesteps, initial=run.buffer.steps, disable=None)))
    return folder


def main() -> None:
    warnings.filterwarnings("ignore", ".*(is out of date|but the default value `None`|capturable=True)")
    try:
        train(tyro.cli(Args))
    except (RunError, OSError, getattr(sys.modules.get("wandb"), "Error", RunError)) as error:
        busy = isinstance(error, filelock.Timeout)
        sys.exit("Another process is training in this --run-dir. Stop it, or choose another." if busy else str(error))


if __name__ == "__main__":
    main()
