"""`Extras`: all that a script calls. People's copies outlive releases, so its public names stay as they are."""

import errno
import json
import shlex
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Self

import gymnasium as gym
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from sd3_extras import Refusal, checks, claim, folder, speed, trial
from sd3_extras.checkpoints import Checkpoints, load_tensors, roll_back, save_tensors
from sd3_extras.script import Script
from sd3_extras.settings import shareable
from sd3_extras.tracking import client, uploading
from sd3_extras.tracking.follower import Follower

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FIRST_TRACKED_SECONDS = 10  # with --track, the wait for a start's first checkpoint


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_FULL


class Extras:
    """Entering refuses what can't work, and locks the run folder and rolls it back to its last checkpoint."""

    def __init__(self, args: Any, names: dict[str, Any]) -> None:
        self.args = args
        self.script = Script(names)
        self.finished = False  # whether there is nothing to train
        self.evaluation_due = False  # whether the step at which training starts has yet to be evaluated
        self.follower: Follower | None = None
        self.origin = time.monotonic()  # when training began, had it never stopped
        self.step = 0
        self.training = False
        self.checkpoint: dict[str, Any] | None = None
        self.stack = ExitStack()

    def __enter__(self) -> Self:
        tqdm.set_lock(threading.RLock())  # its default lock starts a process, which warns of a leak after a kill
        with ExitStack() as stack:
            stack.enter_context(self.plain_errors())
            self.prepare(stack)
            if self.finished and self.args.track:
                self.upload()
            self.stack = stack.pop_all()
        if self.finished:
            print(f"{self.args.run_dir} is finished. Raise --total-timesteps to go on.")
        return self

    def __exit__(self, *error: Any) -> None:
        self.stack.__exit__(*error)

    def resume(self, agent: nn.Module, buffer: Any, env: gym.Env) -> int:
        """Load the checkpoint, if there is one, and return the number of steps that the run has taken."""
        args = self.args
        print("Settings:", ", ".join(f"{key}={value}" for key, value in shareable(asdict(args)).items()))
        self.checkpoints = Checkpoints(args, self.script, agent, buffer, env)
        if self.checkpoint:
            self.checkpoints.load(self.checkpoint)
        if args.track:
            self.config |= client.agents_choice()
        claim.record(args.run_dir, self.config, self.script)
        if args.track:
            self.follower = self.stack.enter_context(Follower(args.run_dir, self.config, self.step))

        self.start = self.step
        self.started_at = time.monotonic()
        self.saved_at = self.started_at
        self.origin = self.started_at - (self.checkpoint["seconds"] if self.checkpoint else 0)
        self.checkpoint = None  # which closes its file
        evaluated = folder.has_evaluation(folder.read_table(args.run_dir, "eval.csv"), self.step)
        on_the_grid = self.step % args.eval_frequency == 0 and self.step < args.total_timesteps
        self.evaluation_due = on_the_grid and not evaluated
        self.training = True
        if args.total_timesteps <= args.learning_starts:
            print(f"Note: this run ends within its {args.learning_starts} --learning-starts, so it will learn nothing.")
        print(f"Training from step {self.step}. If it stops, resume with {self.resume_flag()}", flush=True)
        return self.step

    def speed_up(self, agent: nn.Module) -> None:
        """Give the agent the speed-ups that --speedups allows."""
        print(speed.speed_up(agent, self.args, self.script), flush=True)

    def checkpoint_if_due(self, step: int, episode_over: bool, writer: SummaryWriter) -> None:
        """To be called at the end of every step."""
        args = self.args
        if step == self.start + 1:
            writer.add_text("hyperparameters", f"    {json.dumps(shareable(self.config))}", step)
        if step % args.eval_frequency == 0:
            sys.stdout.flush()
            writer.flush()
        if args.snapshot_frequency and step % args.snapshot_frequency == 0:
            save_tensors(args.run_dir / "snapshots" / f"{step}.pt", self.checkpoints.weights())
        if episode_over:
            speed.cover_new_networks(self.checkpoints.agent, args)
        time_is_up = episode_over and time.monotonic() - self.saved_at >= self.checkpoint_seconds()
        if time_is_up or step == args.total_timesteps:
            writer.flush()
            self.checkpoints.save(step, time.monotonic() - self.origin)
            if self.follower:
                self.follower.checkpoint_saved(step)
            self.saved_at = time.monotonic()
        self.step = step

    def checkpoint_seconds(self) -> float:
        """wandb gets a step once it is in a checkpoint, so a tracked run's waits start short, and double."""
        usual = 60 * self.args.checkpoint_minutes
        if not self.follower:
            return usual
        return min(usual, max(FIRST_TRACKED_SECONDS, self.saved_at - self.started_at))

    def prepare(self, stack: ExitStack) -> None:
        args = self.args
        warnings.filterwarnings("ignore", ".*is out of date")  # gymnasium's remark on the -v4 environments
        checks.validate(args, self.script)
        self.config = claim.describe(args, self.script)
        self.finished = claim.inspect(args.run_dir, self.config, self.script)
        if self.finished:
            return
        trial.try_out(args, self.script)
        if args.track:
            client.log_in()

        stack.enter_context(claim.locked(args.run_dir))
        self.finished = claim.inspect(args.run_dir, self.config, self.script)  # again, now that nobody else can write
        if self.finished:
            return
        if (args.run_dir / "checkpoint.pt").exists():
            self.go_back()
        else:
            stack.enter_context(self.afresh())

    def go_back(self) -> None:
        run_dir = self.args.run_dir
        old = json.loads((run_dir / "config.json").read_bytes())
        checkpoint = load_tensors(run_dir / "checkpoint.pt")
        self.step = checkpoint["steps"]
        end = self.args.total_timesteps
        if end < self.step:
            advice = f"To see it as it was, use `sd3-benchmark compare --at-step {end}`."
            raise Refusal(f"{run_dir} has reached step {self.step}, beyond --total-timesteps {end}. {advice}")

        roll_back(run_dir, checkpoint)
        if self.step == old["total_timesteps"] < end:  # an extension keeps the weights of the old end
            save_tensors(run_dir / "snapshots" / f"{self.step}.pt", checkpoint["agent"])
        self.config |= uploading.inherited(old, self.args)
        self.checkpoint = checkpoint
        self.finished = folder.is_finished(run_dir, end)
        if self.finished:
            folder.write(run_dir / "config.json", json.dumps(old | {"total_timesteps": end}, indent=2).encode())

    def upload(self) -> None:
        """--track on a finished run sends what wandb lacks of it."""
        client.log_in()
        run_dir = self.args.run_dir
        old = json.loads((run_dir / "config.json").read_bytes())
        place = uploading.Place.of(self.config | uploading.inherited(old, self.args))
        uploading.upload(run_dir, place, before=old["total_timesteps"] + 1)

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Start from step 0. If the run is refused before its first step, take away what it wrote."""
        run_dir = self.args.run_dir
        old = claim.recorded_config(run_dir)
        if old:
            claim.clear(run_dir, old["algorithm"])
            if not claim.differences(old, self.config):
                self.config |= uploading.inherited(old, self.args)
        claim.record(run_dir, self.config, self.script)
        for name, header in folder.HEADERS.items():
            folder.write(run_dir / name, header.encode())
        try:
            yield
        except Refusal, self.script.error:
            if not folder.has_evaluation(folder.read_table(run_dir, "eval.csv"), 0):
                self.training = False
                claim.clear(run_dir, self.script.algorithm)
                (run_dir / "config.json").unlink()
            raise

    def resume_flag(self) -> str:
        return f"--run-dir {shlex.quote(str(self.args.run_dir))}"

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Turn all that isn't a bug into the script's RunError, with the step at which it happened."""
        report_in_thread = threading.excepthook

        def unless_disk_full(failure: Any) -> None:
            if not is_disk_full(failure.exc_value):  # TensorBoard raises that again in the main thread
                report_in_thread(failure)

        threading.excepthook = unless_disk_full
        try:
            yield
        except (Refusal, self.script.error) as error:
            where = f"Stopped at step {min(self.step + 1, self.args.total_timesteps)}: " if self.training else ""
            raise self.script.error(f"{where}{error}") from error
        except OSError as error:
            if not is_disk_full(error):
                raise
            problem = f"Can't write {error.filename or self.args.run_dir}: {error.strerror}"
            raise self.script.error(f"{problem}. Make room, and resume with {self.resume_flag()}") from error
        except KeyboardInterrupt:
            if not self.script.is_the_program():
                raise
            print(f"Stopped at step {self.step}. Resume with {self.resume_flag()}", file=sys.stderr)
            sys.exit(130)
        finally:
            threading.excepthook = report_in_thread
