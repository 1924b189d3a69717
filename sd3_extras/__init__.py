"""What a training script gains when sd3-rl is installed: checks, resuming, tracking and speed.

A script calls `sd3_extras.training.Extras` and nothing else. `code`, `settings` and `folder` hold the rules that
`sd3_benchmark` shares, and import no PyTorch.
"""


class Refusal(Exception):
    """A run can't start or go on, for a reason that its user can fix. It leaves a script as the script's `RunError`."""
