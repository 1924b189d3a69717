"""What a copy keeps on its agent comes back from a checkpoint as it was, or is named."""

import itertools
import random
import tempfile
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from helpers import SCRIPTS, load
from sd3_extras.script import Script
from sd3_extras.state import State


class Transition(NamedTuple):
    state: np.ndarray
    reward: float


class Phase(Enum):
    EARLY = 1
    LATE = 2


@dataclass(frozen=True, slots=True)
class Frozen:
    x: float


@dataclass
class Node:
    parent: Node | None = None
    children: list = field(default_factory=list)


class Ring(deque):
    pass


class Ticker:
    """Only its `state_dict` can save it."""

    def __init__(self):
        self.ticks = itertools.count()
        self.history = []

    def tick(self):
        self.history.append(next(self.ticks))
        return self.history[-1]

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history.clear()
        self.history += state["history"]
        self.ticks = itertools.count(len(self.history))


def halve(x):
    return x / 2


SCRIPT = Script(vars(SCRIPTS["td3"]) | {"__name__": __name__, "Phase": Phase, "halve": halve})


def resumed(make, change, make_later=None):
    """A new agent that has loaded the file of one that `change` has trained, and the paths that the file lacks."""
    agent = nn.Module()
    make(agent)
    state = State(SCRIPT, "cpu", {"agent": agent})
    change(agent)
    packer = state.packer()
    torch.save(packer.packed, "state.pt")

    fresh = nn.Module()
    (make_later or make)(fresh)
    assert State(SCRIPT, "cpu", {"agent": fresh}).load(load("state.pt")) == []
    return fresh, packer.unsaved


def setting(**values):
    def change(agent):
        for name, value in values.items():
            setattr(agent, name, value() if callable(value) else value)

    return change


VALUES = [
    2**70,
    float("inf"),
    1j,
    "β",
    b"",
    bytearray(b"\xff"),
    np.float32(0.1),
    np.bool_(True),
    np.arange(6).reshape(2, 3).T,
    np.arange(1000.0)[::-1],
    np.zeros((0, 3)),
    np.array(["a", "bc"]),
    np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]),
    np.array([None, (1, np.ones(2)), 3], object),
    torch.ones(2, dtype=torch.bfloat16),
    torch.ones(3).expand(2, 3),
    torch.Size([2, 3]),
    torch.float64,
    {1, 2},
    frozenset({(1, 2)}),
    {(1, 2): [3, {"kind": None}]},
    Counter("aab"),
    OrderedDict(b=1, a=2),
    defaultdict(list, a=[1]),
    deque([Transition(np.ones(2), 1.0)], maxlen=3),
    Ring([1], 2),
    [namedtuple("Experience", "s a")(1, 2)],
    SimpleNamespace(a=1),
    Frozen(2.0),
    Phase.LATE,
    [halve],
    nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.3)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("at_the_start", [True, False])
def test_a_value_comes_back_with_its_type(value, at_the_start):
    agent, unsaved = resumed(setting(x=lambda: value if at_the_start else None), setting(x=lambda: value))
    assert unsaved == []
    assert type(agent.x) is type(value)
    assert repr(agent.x) == repr(value)


def test_a_large_array_and_the_tensor_that_shares_its_memory():
    def make(agent):
        agent.array = np.zeros(1000, np.float32)
        agent.tensor = torch.from_numpy(agent.array)
        agent.tail = agent.tensor[-2:]

    agent, _ = resumed(make, lambda agent: agent.array.fill(3))
    agent.array[-1] = 4
    assert agent.tail.tolist() == [3, 4]


def test_what_was_one_object_stays_one_and_what_parted_stays_apart():
    zero = np.zeros(1)

    def change(agent):
        agent.mean = agent.mean + 1
        agent.twin = agent.tree
        agent.tree.children.append(Node(agent.tree))

    agent, _ = resumed(setting(origin=zero, mean=zero, tree=Node), change)
    assert [zero, agent.origin, agent.mean] == [0, 0, 1]
    assert agent.twin.children[0].parent is agent.tree


def test_nested_defaultdicts_keep_their_factories():
    make = setting(visits=lambda: defaultdict(lambda: defaultdict(int)))
    agent, unsaved = resumed(make, lambda agent: agent.visits["a"].update(b=2))
    assert [agent.visits["a"]["b"], agent.visits["a"]["c"], agent.visits["d"]["e"], unsaved] == [2, 0, 0, []]


def seeded_space():
    return gym.spaces.Box(0, 1, (), seed=0)


@pytest.mark.parametrize("at_the_start", [True, False])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(0), lambda rng: rng.normal()),
        (lambda: np.random.Generator(np.random.MT19937(0)), lambda rng: rng.normal()),
        (lambda: np.random.RandomState(0), lambda rng: rng.normal()),
        (lambda: random.Random(0), lambda rng: rng.gauss()),
        (lambda: torch.Generator().manual_seed(0), lambda rng: torch.randn((), generator=rng)),
    ],
)
def test_a_generator_goes_on_with_its_next_number(make, draw, at_the_start):
    used = make()
    draw(used)
    agent, _ = resumed(setting(rng=make if at_the_start else None), setting(rng=lambda: used))
    assert draw(agent.rng) == draw(used)


def test_objects_of_libraries_and_with_a_state_dict():
    def change(agent):
        agent.ticker.tick()
        agent.space.sample()
        agent.statistics.update(np.array([1.0, 3.0]))

    agent, unsaved = resumed(setting(ticker=Ticker, space=seeded_space, statistics=RunningMeanStd), change)
    space = seeded_space()
    space.sample()
    assert [agent.ticker.tick(), agent.space.sample(), unsaved] == [1, space.sample(), []]
    assert agent.statistics.mean == pytest.approx(2, abs=1e-3)


def test_a_value_that_training_left_alone_follows_the_new_start():
    agent, _ = resumed(setting(device="cuda", end=100, done=0), setting(done=7), setting(device="cpu", end=200, done=0))
    assert [agent.device, agent.end, agent.done] == ["cpu", 200, 7]


def test_what_training_deleted_stays_deleted():
    def change(agent):
        del agent.warming_up
        del agent.ensemble[0]

    make = setting(warming_up=True, ensemble=lambda: nn.ModuleList([nn.Linear(1, 1), nn.Linear(2, 2)]))
    agent, _ = resumed(make, change)
    assert not hasattr(agent, "warming_up")
    assert [layer.weight.shape for layer in agent.ensemble] == [(2, 2)]


def test_a_librarys_new_object_that_cant_be_saved_whole_is_named_and_left_out():
    def change(agent):
        agent.scheduler = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(agent.parameters()), lambda step: 1)

    agent, unsaved = resumed(setting(net=lambda: nn.Linear(1, 1), scheduler=None), change)
    assert [agent.scheduler, unsaved] == [None, ["agent.scheduler"]]


def chain(length):
    node = None
    for _ in range(length):
        node = Node(node)
    return node


@pytest.mark.parametrize(
    "make", [itertools.count, threading.Lock, threading.Event, lambda: iter([1]), lambda: [1, (x for x in "a")]]
)
def test_what_cant_be_saved_is_named_and_the_rest_is_saved(make):
    agent, unsaved = resumed(setting(odd=make, count=0), setting(count=1))
    assert [unsaved, agent.count] == [["agent.odd"], 1]


def test_a_function_that_training_swapped_or_whose_closure_moved_is_named():
    def make(agent):
        calls = 0

        def count():
            nonlocal calls
            calls += 1

        agent.count = count
        agent.schedule = lambda step: 1.0

    def change(agent):
        agent.count()
        agent.schedule = lambda step: 0.5

    assert resumed(make, change)[1] == ["agent.count", "agent.schedule"]


def test_a_chain_too_long_to_follow_is_named():
    _, unsaved = resumed(setting(), setting(chain=lambda: chain(5000)))
    assert unsaved[0].startswith("agent.chain.parent")


def test_a_file_cant_have_an_object_of_a_library_built():
    packed = {"kind": "object", "in_place": False, "class": "tempfile:TemporaryDirectory", "attributes": {}}
    assert tempfile.TemporaryDirectory  # so that it is there to be found
    agent = nn.Module()
    assert State(SCRIPT, "cpu", {"agent": agent}).load({"agent": {"x": packed}}) == ["agent.x"]
    assert not hasattr(agent, "x")
