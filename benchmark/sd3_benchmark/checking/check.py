"""`sd3-benchmark check`: test a copy of a script, and an environment, before a long run."""

import re
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import gymnasium as gym
import numpy as np
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy
from sd3_benchmark.checking.difference import Difference, Origin, first_difference
from sd3_benchmark.checking.short_runs import Plan, ShortRun
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import find_script, import_script
from sd3_extras import folder
from sd3_extras.checkpoints import load_tensors

REPEATS = "repeats from one seed"
RESUMES = "resumes exactly after a kill"
REPLAYS = "gives the same results with --speedups on"
LOADS = "loads as a policy that earns its last evaluation"

UNSEEDED = "a generator that --seed doesn't reach, such as np.random.default_rng(), or the clock"
WHY_NO_REPEAT = {
    Origin.ENVIRONMENT: f"the environment ignores the seed of `reset`, or draws from {UNSEEDED}.",
    Origin.ACTING: f"actions come from env.action_space.sample(), or from {UNSEEDED}.",
    Origin.NETWORKS: f"the agent or the buffer draws from {UNSEEDED}, or goes by the order of a set.",
    Origin.EVALUATION: f"`evaluate` draws from {UNSEEDED}.",
}
LOST_STATE = "a local variable of `train`, a global or a class attribute changes in training. Keep it on the agent."
LOST_IN_ENVIRONMENT = "the environment carries state from one episode to the next. Keep that state in a wrapper."
FROZEN = (
    "`act` or `update` reads a Python value that changes, such as a schedule, and a replay keeps its first value. "
    "Hold it in a tensor and change that in place, or leave --speedups at auto."
)
NOTICED_ON_A_CPU_ALONE = re.compile("gives other numbers|reads a tensor's value|shape depends on data")
UNSAFE_ON_A_GPU = "A CPU notices that, but a CUDA graph would fail or go wrong. On a GPU, leave --speedups at auto."
NOT_IN_WEIGHTS = "acting depends on something that isn't kept on the agent, or `evaluate` plays in a way of its own."
ROUNDING = 1e-4  # of a return


@dataclass
class Args:
    """Test a script with short runs of small networks on the CPU. Other flags, such as --env-id, go to the script."""

    script: Positional[str]  # a file, or one of our algorithms


@dataclass
class Verdict:
    claim: str
    word: str  # PASS, FAIL or SKIP
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([f"{self.word}  {self.claim}", *(textwrap.indent(note, " " * 6) for note in self.notes)])


def crashed(claim: str, run: ShortRun) -> Verdict:
    return Verdict(claim, "FAIL", [f"The run ended with exit code {run.process.returncode}:", *run.output()[-20:]])


def differed(claim: str, difference: Difference, cause: str, warnings: list[str]) -> Verdict:
    return Verdict(claim, "FAIL", [f"What differed: {difference.text}.", f"Likely cause: {cause}", *warnings])


class Checker:
    """Runs the script four times at once, and compares the others with the first."""

    def __init__(self, plan: Plan, place: Path, stack: ExitStack) -> None:
        self.plan = plan
        self.settings = plan.settings()
        self.stack = stack
        self.resumed: ShortRun | None = None
        self.resumed_at = 0
        self.first = ShortRun(plan, place / "first", stack)
        self.second = ShortRun(plan, place / "second", stack)
        self.killed = ShortRun(plan, place / "killed", stack, checkpoint_minutes=0)
        self.replayed = ShortRun(plan, place / "replayed", stack, speedups="on") if plan.has("speedups") else None

    def verdicts(self) -> Iterator[Verdict]:
        self.kill_and_resume()
        if not self.first.succeeds():
            yield crashed("trains", self.first)
            return
        yield Verdict("trains", "PASS", self.first.warnings())
        repeats = self.repeats()
        yield repeats
        if repeats.word == "PASS":
            yield self.resumes()
            yield self.replays()
        else:
            yield from (Verdict(claim, "SKIP", ["That takes a run that repeats."]) for claim in (RESUMES, REPLAYS))
        yield self.loads()

    def kill_and_resume(self) -> None:
        halfway = (self.settings.learning_starts + self.settings.total_timesteps) // 2
        if self.killed.kill_after_a_checkpoint(halfway - self.settings.snapshot_frequency):
            self.resumed_at = load_tensors(self.killed.run_dir / "checkpoint.pt")["steps"]
            if self.resumed_at < self.settings.total_timesteps:
                self.resumed = ShortRun(self.plan, self.killed.run_dir, self.stack)

    @cached_property
    def columns(self) -> list[str]:
        """What each number in a row of the usual buffer is a part of."""
        with self.plan.script.make_env(self.settings) as env:
            state_size = gym.spaces.flatdim(env.observation_space)
            action_size = gym.spaces.flatdim(env.action_space)
        return ["state"] * state_size + ["action"] * action_size + ["next state"] * state_size + ["reward", "end"]

    def difference(self, other: ShortRun) -> Difference | None:
        return first_difference(self.first.run_dir, other.run_dir, self.columns, self.settings.total_timesteps)

    def repeats(self) -> Verdict:
        if not self.second.succeeds():
            return crashed(REPEATS, self.second)
        difference = self.difference(self.second)
        if difference:
            return differed(REPEATS, difference, WHY_NO_REPEAT[difference.origin], [])
        return Verdict(REPEATS, "PASS")

    def resumes(self) -> Verdict:
        if self.resumed is None:
            if self.killed.process.returncode > 0:
                return crashed(RESUMES, self.killed)
            problem = "The run saved no checkpoint between half-way and its end."
            cause = "its episodes are too long for --total-timesteps, or it doesn't call extras.checkpoint_if_due."
            return Verdict(RESUMES, "FAIL", [problem, f"Likely cause: {cause}"])
        if not self.resumed.succeeds():
            return crashed(RESUMES, self.resumed)
        difference = self.difference(self.resumed)
        if difference:
            cause = LOST_IN_ENVIRONMENT if difference.origin is Origin.ENVIRONMENT else LOST_STATE
            return differed(f"{RESUMES}, from step {self.resumed_at}", difference, cause, self.resumed.warnings())
        return Verdict(RESUMES, "PASS")

    def replays(self) -> Verdict:
        if self.replayed is None:
            return Verdict(REPLAYS, "SKIP", ["The script has no such flag."])
        if not self.replayed.succeeds():
            return crashed(REPLAYS, self.replayed)
        warnings = [line for line in self.replayed.warnings() if line not in self.first.warnings()]
        difference = self.difference(self.replayed)
        if difference:
            return differed(REPLAYS, difference, FROZEN, warnings)
        if any(NOTICED_ON_A_CPU_ALONE.search(line) for line in warnings):
            return Verdict(REPLAYS, "FAIL", [*warnings, UNSAFE_ON_A_GPU])
        return Verdict(REPLAYS, "PASS", warnings)

    def loads(self) -> Verdict:
        evaluations = folder.read_table(self.first.run_dir, "eval.csv")
        logged = [float(row.split(",")[2]) for row in folder.rows_at(evaluations, self.settings.total_timesteps)]
        seed = (self.settings.seed + 100) % 2**31
        try:
            policy = Policy(Run(self.first.run_dir), self.plan.script.SCRIPT)
            with policy.make_env(seed) as env:
                earned = [list(policy.play(env, None if i else seed))[-1].total for i in range(len(logged))]
        except Exception:  # the script's own code, used in a way that it didn't expect
            cause = "the script lacks a name that docs/baseline.md asks for, or its agent can't act outside `train`."
            return Verdict(LOADS, "FAIL", [traceback.format_exc(limit=-3).rstrip(), f"Likely cause: {cause}"])
        if not np.allclose(earned, logged, rtol=ROUNDING, atol=ROUNDING * np.abs(logged).max()):
            returns = f"it earns {np.round(earned, 4).tolist()}, and eval.csv has {np.round(logged, 4).tolist()}"
            return Verdict(LOADS, "FAIL", [f"What differed: {returns}.", f"Likely cause: {NOT_IN_WEIGHTS}"])
        return Verdict(LOADS, "PASS")


def main(args: Args, flags: list[str]) -> None:
    script = import_script(find_script(args.script))
    missing = [name for name in ("Args", "resolve", "make_env", "Agent", "SCRIPT") if not hasattr(script, name)]
    if missing:
        raise BenchmarkError(f"{args.script} lacks {', '.join(missing)}. Start from a copy of one of our scripts.")
    plan = Plan.shortened(script, flags)
    settings = plan.settings()
    if settings.total_timesteps <= settings.learning_starts:
        raise BenchmarkError("The runs would make no update. Raise --total-timesteps above --learning-starts.")
    print(f"Checking {args.script} on {settings.env_id}, with runs of {settings.total_timesteps} steps.", flush=True)

    failures = 0
    with tempfile.TemporaryDirectory() as place, ExitStack() as stack:
        for verdict in Checker(plan, Path(place), stack).verdicts():
            print(verdict, flush=True)
            failures += verdict.word == "FAIL"
    if failures:
        raise BenchmarkError(f"{args.script} failed {failures} of its checks.")
