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
add = script.ReplayBuffer.add
evaluate = script.evaluate
save = torch.save
steps = 0


def die_if(condition):
    if condition:
        os.kill(os.getpid(), getattr(signal, signal_name))


def doomed_add(buffer, *transition):
    global steps
    die_if(moment == "step" and steps == int(number))
    add(buffer, *transition)
    steps = buffer.steps


def doomed_evaluate(*arguments):
    die_if(moment == "evaluation" and steps == int(number))
    return evaluate(*arguments)


def doomed_save(content, file):
    if moment == "save" and content.get("steps", -1) >= int(number):
        whole = io.BytesIO()
        save(content, whole)
        file.write(whole.getvalue()[: whole.tell() // 2])
        file.flush()
        die_if(True)
    save(content, file)


script.ReplayBuffer.add = doomed_add
script.evaluate = doomed_evaluate
torch.save = doomed_save
script.main()
