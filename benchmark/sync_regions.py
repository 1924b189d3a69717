"""Keep the scripts' shared regions byte-identical: `python benchmark/sync_regions.py`.

A region runs from its `# --- shared: NAME ---` heading to the next `# --- ` heading. It is written in the first script
of SCRIPTS that has it, and copied from there to the others.
"""

import re
from pathlib import Path

SCRIPTS = [f"{algorithm}_continuous.py" for algorithm in ("sd3", "td3", "sd2", "td3k", "ddpg", "sac")]
REGION = re.compile(r"^# --- shared: (.+?) ---\n.*?(?=^# --- |\Z)", re.MULTILINE | re.DOTALL)


def drifted(root: Path) -> dict[Path, str]:
    """The scripts whose shared regions differ from their source, each with the text that it should have."""
    sources: dict[str, str] = {}
    repairs = {}
    for path in (root / name for name in SCRIPTS):
        text = path.read_text(encoding="utf-8")
        repaired = REGION.sub(lambda region: sources.setdefault(region[1], region[0]), text)
        if repaired != text:
            repairs[path] = repaired
    return repairs


if __name__ == "__main__":
    for script, source in drifted(Path(__file__).resolve().parents[1]).items():
        script.write_text(source, encoding="utf-8")
        print(f"Updated {script.name}")
