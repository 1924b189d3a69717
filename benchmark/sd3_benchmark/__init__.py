"""Everything around the training scripts: sweeps, comparisons, analyses and loading a trained policy."""

from pathlib import Path

lazy from sd3_benchmark.analyses.policy import Policy  # most commands need no PyTorch, which takes a second
lazy from sd3_benchmark.results.runs import Run


class BenchmarkError(Exception):
    """A request can't be met, for a reason that its user can mend."""


def load_policy(run_dir: str | Path, script: str | Path | None = None) -> Policy:
    """The policy in a run folder, on the CPU. Name the `script` that trained it unless that is one of ours."""
    return Policy(Run(Path(run_dir)), Path(script) if script else ())
