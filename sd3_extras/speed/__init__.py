"""The same numbers up to rounding, faster (docs/speed.md). The script's own code stays the one definition of them."""

from functools import partial
from typing import Any

from sd3_extras import code
from sd3_extras.script import Script
from sd3_extras.speed import arithmetic, sweep
from sd3_extras.speed.replay import Replayer


def speed_up_cpu(agent: Any, args: Any) -> list[str]:
    """Take the speed-ups that no edit can upset, and name them."""
    onednn = arithmetic.onednn_is_safe(agent, getattr(args, "batch_size", 100))
    agent.update = partial(arithmetic.call, arithmetic.ONEDNN if onednn else None, agent.update)
    agent.act = partial(arithmetic.call, None, agent.act)
    used = ["flushed denormals"]
    if onednn:
        arithmetic.spare_narrow_layers(agent)
        used.append("oneDNN")
    if sweep.attach(agent) and hasattr(args, "num_noise_samples"):
        used.append("the sweep")
    return used


def cover_new_networks(agent: Any, args: Any) -> None:
    """Between episodes, a network that training has made gets what a resume would give it, so that both round alike."""
    if args.speedups != "off" and not args.cuda:
        arithmetic.spare_narrow_layers(agent)
        sweep.attach(agent)


def speed_up(agent: Any, args: Any, script: Script) -> str:
    """Give the agent what --speedups allows, and return a line that says what that is."""
    if args.speedups == "off":
        return "Speed-ups: none. `--speedups auto` is faster."
    untouched = code.is_released(script.source) and script.is_the_program()
    replaying = args.speedups == "on" or untouched
    if replaying:
        replayer = Replayer(agent, args)
        replayer.take_over("act")
        replayer.take_over("learn" if hasattr(agent, "learn") else "update")

    used = [] if args.cuda else speed_up_cpu(agent, args)
    if replaying:
        used.append("CUDA graphs" if args.cuda else "replay")
    line = f"Speed-ups: {', '.join(used) or 'none'}."
    if replaying:
        return line
    return f"{line} `--speedups on` also replays each step, which freezes its Python: `sd3-benchmark check` tests that."
