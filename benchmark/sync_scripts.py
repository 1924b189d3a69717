"""Copy what the scripts share from sd3_continuous.py to the other five: `python benchmark/sync_scripts.py`."""

import re
from pathlib import Path

ORIGINAL = "sd3_continuous.py"
SIBLINGS = [f"{algorithm}_continuous.py" for algorithm in ("ddpg", "sd2", "td3", "td3k", "sac")]

# Each shared part runs from the first text to just before the second. A script may lack a part.
PARTS = [
    ("This file runs alone.", "@dataclass"),  # the imports and the kinds of setting
    ("    gamma: ", "\n\n\n"),  # the settings that every algorithm has
    ("def mlp(", "\n\n\n"),
    ("        self.net = mlp(state_size, *hidden_sizes, action_size)", "\n\n\n"),  # the deterministic actor
    ("class Critic(", "\n\n\n"),
    ("def softmax_value(", "\n\n\n"),
    ("def descend(", 'if __name__ == "__main__"'),  # all that follows the agent
]


def synced(text: str, original: str) -> str:
    for start, end in PARTS:
        part = re.compile(f"{re.escape(start)}.*?(?={re.escape(end)})", re.DOTALL)
        source = part.findall(original)[0]
        for copy in part.findall(text):
            text = text.replace(copy, source)
    return text


def drifted(root: Path) -> dict[Path, str]:
    """The scripts whose shared parts differ from the original's, each with the text that it should have."""
    original = (root / ORIGINAL).read_text(encoding="utf-8")
    repairs = {}
    for name in SIBLINGS:
        text = (root / name).read_text(encoding="utf-8")
        repaired = synced(text, original)
        if repaired != text:
            repairs[root / name] = repaired
    return repairs


if __name__ == "__main__":
    for script, source in drifted(Path(__file__).resolve().parents[1]).items():
        script.write_text(source, encoding="utf-8")
        print(f"Updated {script.name}")
