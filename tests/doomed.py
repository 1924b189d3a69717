"""Run a script that signals itself at a chosen moment: doomed.py SIGNAL MOMENT NUMBER SCRIPT FLAGS…

MOMENT is `step` (that training step), `evaluation` (the one at that step) or `save` (halfway through the first
checkpoint from that step on).
"""

import io
import os
import signal
import sys
from pathlib import Path

import torch

from sd3_benchmark.scripts import import_script

_, signal_name, moment, number, *sys.argv = sys.argv
script = import_script(Path(sys.argv[0]))
policy, save = script.Run.policy, torch.save


def die_if(condition):
    if condition:
        os.kill(os.getpid(), getattr(signal, signal_name))


def doomed_policy(run, state, explore=True):
    die_if(moment == ("step" if explore else "evaluation") and run.buffer.steps == int(number))
    return policy(run, state, explore)


def doomed_save(content, file):
    if moment == "save" and content.get("steps", -1) >= int(number):
        save(content, whole := io.BytesIO())
        file.write(whole.getvalue()[: whole.tell() // 2])
        file.flush()
        die_if(True)
    save(content, file)


script.Run.policy, torch.save = doomed_policy, doomed_save
script.main()
