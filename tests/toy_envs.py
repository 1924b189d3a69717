"""Tiny environments with known answers, or with one awkward trait each. Use them as `toy_envs:NAME-v0`."""

import copy
import ctypes
import itertools
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple

SPACES = {
    "unit": Box(-1, 1, (1,)),
    "offset": Box(10, 12, (1,)),
    "uneven": Box(np.float32([-1, 0]), np.float32([1, 100])),
    "awkward": Box(np.float32([0.1, -1e30, 3]), np.float32([0.7, 1e-3, 3])),
    "matrix": Box(-2, 3, (2, 3)),
    "scalar": Box(-0.3, 0.7, ()),
    "float64": Box(0.1, 0.3, (2,), np.float64),
    "integer": Box(0, 9, (2,), np.int64),
    "huge": Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    "unbounded": Box(0, np.inf, (1,)),
    "dict": Dict(b=Box(0, 1, (2, 2)), a=Discrete(3)),
    "tuple": Tuple([Box(0, 1, (2,)), Dict(x=MultiDiscrete([2, 3]))]),
    "discrete": Discrete(4),
    "sequence": Sequence(Discrete(2)),
    "image": Box(0, 255, (8, 8, 3), np.uint8),
    "images": Dict(camera=Box(0, 255, (256, 256, 3), np.uint8)),
}


class Toy(gym.Env):
    """Pays 1 a step, or -(a - best)², and rejects any action outside its space."""

    taken = []

    def __init__(self, actions="unit", observations=None, best=None, terminate_after=None):
        self.action_space = SPACES[actions]
        self.observation_space = copy.deepcopy(SPACES[observations or "unit"])
        self.random, self.best, self.terminate_after = observations is not None, best, terminate_after

    def observe(self):
        return self.observation_space.sample() if self.random else np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed or 0)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert isinstance(action, np.ndarray) and self.action_space.contains(action), action
        Toy.taken.append(action)
        self.t += 1
        reward = 1.0 if self.best is None else -((action - self.best) ** 2)  # an array, as users' rewards often are
        return self.observe(), reward, self.t == self.terminate_after, False, {}


class Clock(Toy):
    """Observes the time, always in the same array."""

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space, self.array = Box(0, np.inf, (1,)), np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.t
        return self.array


class Faulty(Toy):
    """Gives one bad value, at its 43rd step."""

    def __init__(self, where, value):
        super().__init__()
        self.where, self.value, self.steps = where, float(value), 0

    def reset(self, **options):
        observation, info = super().reset(**options)
        return observation + (self.value if self.where == "reset" and self.steps >= 40 else 0), info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        bad = {self.where: self.value} if self.steps == 43 else {}
        return observation + bad.get("observation", 0), reward + bad.get("reward", 0), *rest


class Sticky(Clock):
    """Like BipedalWalker, it carries state through a seeded reset: each episode pays 1 more a step than the last."""

    def __init__(self, **options):
        super().__init__(**options)
        self.episodes = itertools.count(1)

    def reset(self, **options):
        self.pay = next(self.episodes)
        return super().reset(**options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


class Meddling(Toy):
    """Its constructor consumes its argument, and seeds PyTorch."""

    def __init__(self, options):
        super().__init__(terminate_after=options.pop("length", None))
        torch.manual_seed(0)


class Finite(Toy):
    """It has data for five steps, and no more."""

    def observe(self):
        return np.zeros((6, 1), np.float32)[self.t]


class Goal(Toy):
    """Its first episode succeeds, and no later one."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"is_success": self.episodes == 1}


class Native(Toy):
    """Hands its seed to C, as an int."""

    def reset(self, *, seed=None, options=None):
        if seed is not None and ctypes.c_int(seed).value != seed:
            raise OverflowError(seed)
        return super().reset(seed=seed)


class Careless(Toy):
    """Draws from a global generator, also as it is made. It may seed that generator itself."""

    DRAW = {"numpy": np.random.rand, "python": random.random, "torch": lambda: torch.rand(()).item()}

    def __init__(self, library, reseeds=False):
        super().__init__()
        self.draw = self.DRAW[library]
        self.reseeds = reseeds
        self.offset = self.draw()

    def reset(self, *, seed=None, options=None):
        if self.reseeds and seed is not None:
            torch.manual_seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.draw() - self.offset])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.draw() + self.offset + action.item(), *rest


class Unseeded(Toy):
    """Draws from a generator that no seed reaches."""

    def observe(self):
        return np.float32([random.SystemRandom().random()])


class Outdated(Toy):
    """Breaks one of gymnasium's rules."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "no seed":
            self.reset = lambda: Toy.reset(self)
        if fault == "no space":
            del self.observation_space
        if fault == "missing key":
            self.observation_space = Dict(x=SPACES["unit"], y=SPACES["unit"])

    def reset(self, **options):
        observation, info = super().reset(**options)
        results = {
            "no info": observation,
            "wrong size": (np.zeros(3, np.float32), info),
            "missing key": ({"x": observation}, info),
        }
        return results.get(self.fault, (observation, info))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        results = {
            "four results": (observation, reward, terminated, info),
            "vector reward": (observation, np.ones(2), terminated, truncated, info),
            "no reward": (observation, None, terminated, truncated, info),
            "later wrong size": (np.zeros(3, np.float32), reward, terminated, truncated, info),
            "info is None": (observation, reward, terminated, truncated, None),
        }
        return results.get(self.fault, (observation, reward, terminated, truncated, info))


class Buggy(Toy):
    """Raises an error in its own code."""

    def __init__(self, where, error):
        super().__init__()
        self.where = where
        self.error = error
        self.bug("constructor")

    def bug(self, where):
        if where == self.where:
            raise self.error("a bug of its own")

    def step(self, action):
        self.bug("step")
        return super().step(action)


class Exclusive(Toy):
    """Its simulator allows one instance at a time."""

    in_use = False

    def __init__(self):
        super().__init__()
        if Exclusive.in_use:
            raise RuntimeError("the simulator is running already")
        Exclusive.in_use = True

    def close(self):
        Exclusive.in_use = False


class Shared(Toy):
    """All its instances move one body, as with PyBullet's default connection."""

    position = 0.0

    def reset(self, **options):
        Shared.position = 0.0
        return super().reset(**options)

    def observe(self):
        return np.float32([Shared.position])

    def step(self, action):
        Shared.position += action.item() / 10
        return super().step(action)


class Centred(gym.ObservationWrapper):
    """A home-made normaliser."""

    mean = 0.0

    def observation(self, observation):
        self.mean += (observation - self.mean) / 100
        return observation - self.mean


for wrapper in (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Centred):
    gym.register(f"{wrapper.__name__}-v0", lambda wrapper=wrapper: wrapper(gym.make("Pendulum-v1")))
for cls in (Toy, *Toy.__subclasses__(), Sticky):
    gym.register(f"{cls.__name__}-v0", f"toy_envs:{cls.__name__}", max_episode_steps=5)
gym.register("Unlimited-v0", "toy_envs:Toy")
gym.register("ns/Toy-v0", "toy_envs:Toy", max_episode_steps=5)
