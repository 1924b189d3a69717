"""List the six scripts, as they now are, as released: `python benchmark/release.py`.

This is for maintainers. `--speedups auto` replays a recorded step for a listed script, which would freeze a schedule or
a counter that an edit had added, and `sd3-benchmark` takes all listed versions of a script for one algorithm.
"""

from pathlib import Path

from sd3_extras import code

if __name__ == "__main__":
    for script in sorted(Path(__file__).resolve().parents[1].glob("*_continuous.py")):
        source = script.read_bytes()
        if not code.is_released(source):
            with code.RELEASES.open("a") as file:
                file.write(f"{code.fingerprint(source)} {script.name}\n")
            print(f"Listed {script.name}")
