"""The numbers in the README and docs/results.md, from the tables in this folder.

A page marks each place with `<!-- NAME -->` and `<!-- end -->`, and gets there what the function NAME returns.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from sd3_benchmark.results import paper, stats
from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.display.tables import Row, read_csv
from sd3_benchmark.scripts import ALGORITHMS

HERE = Path(__file__).parent
PLACE = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
BIAS_STEPS = range(20_000, 50_001)
MOVECAR_BEST = 188


def curves_in(*folders: str) -> list[Curves]:
    return [one for folder in folders for one in Curves.from_rows(read_csv(HERE / folder / "evaluations.csv"))]


def number(value: float) -> str:
    return f"{value:z,.0f}".replace("-", "−")


def mean_and_sd(values: np.ndarray) -> str:
    if not len(values):
        return "not run"
    mean = number(values.mean())
    return f"{mean} ± {number(stats.spread(values, 'sd'))}" if len(values) > 1 else mean


def table(header: list[str], lines: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    alignment = ["left" if i < text_columns else "right" for i in range(len(header))]
    return tabulate(lines, header, "pipe", colalign=alignment, disable_numparse=True)


def returns_at(curves: Curves, step: int, measure: str) -> np.ndarray:
    """Each seed's return, by one of the two measures in which the authors published theirs."""
    if measure == "smoothed":
        return paper.smoothed(curves).values[:, curves.steps == step][:, 0]
    return curves.values[:, curves.steps <= step][:, -5:].mean(axis=1)


def beside_the_paper(curves: list[Curves]) -> list[Row]:
    """The rows of paper.csv, each with our seeds' returns, of which there are none where no run reaches it."""
    rows = []
    for row in read_csv(HERE / "paper.csv"):
        step = int(row["step"])
        matches = [one for one in curves if (one.env, one.algorithm) == (row["env"], row["algorithm"])]
        ours = [returns_at(one, step, row["measure"]) for one in matches if step in one.steps]
        theirs = f"{number(float(row['mean']))} ± {number(float(row['sd']))}"
        rows.append(row | {"step": number(step), "ours": ours[0] if ours else np.array([]), "theirs": theirs})
    return rows


def replicated_pairs() -> list[tuple[Row, Row]]:
    """SD3's row and TD3's, for each of the paper's tasks on which either has run."""
    rows = beside_the_paper(curves_in("replicate"))
    tasks = dict.fromkeys(row["env"] for row in rows if len(row["ours"]))
    by_name = {(row["env"], row["algorithm"]): row for row in rows}
    return [(by_name[task, "sd3"], by_name[task, "td3"]) for task in tasks]


def replication() -> str:
    lines = []
    for pair in replicated_pairs():
        line = [pair[0]["env"], pair[0]["step"]]
        for row in pair:
            line += [mean_and_sd(row["ours"]), len(row["ours"]), row["theirs"]]
        lines.append(line)
    return table(["Task", "Step", "Our SD3", "n", "The paper's SD3", "Our TD3", "n", "The paper's TD3"], lines)


def lead() -> str:
    pairs = [(sd3["ours"], td3["ours"]) for sd3, td3 in replicated_pairs()]
    pairs = [pair for pair in pairs if min(map(len, pair)) > 1]
    if not pairs:
        return "**These are too few seeds to say whether SD3's lead over TD3 shows.**"
    chance = stats.probability_of_improvement([sd3 for sd3, _ in pairs], [td3 for _, td3 in pairs])
    verdict = "shows" if chance.low > 0.5 else "doesn't show"
    tasks = "the one task" if len(pairs) == 1 else f"the {len(pairs)} tasks"
    return (
        f"**SD3's lead over TD3 {verdict}** on {tasks} with several seeds of both. The probability that a run of SD3\n"
        f"beats one of TD3 is {chance.value:.2f}, with a 95% interval of {chance.low:.2f} to {chance.high:.2f}."
    )


def todays_tasks() -> str:
    lines = []
    for row in beside_the_paper(curves_in("halfcheetah", "million")):
        if len(row["ours"]):
            names = [row["env"], ALGORITHMS[row["algorithm"]], row["measure"], row["step"]]
            lines.append([*names, len(row["ours"]), mean_and_sd(row["ours"]), row["theirs"]])
    return table(["Task", "Algorithm", "Measure", "Step", "n", "Ours", "The paper"], lines, text_columns=3)


def worked_example() -> str:
    lines = [
        [one.label, len(one.seeds), mean_and_sd(returns_at(one, one.steps[-1], "last five"))]
        for one in curves_in("lhs")
    ]
    return table(["Script", "n", "Return"], lines)


def mean_bias(rows: list[Row], label: str, seed: int) -> float:
    own = [row for row in rows if row["label"] == label and int(row["seed"]) == seed]
    return float(np.mean([float(row["bias"]) for row in own if int(row["step"]) in BIAS_STEPS]))


def value_bias() -> str:
    rows = read_csv(HERE / "bias/bias.csv") + read_csv(HERE / "hopper/bias.csv")
    curves = curves_in("bias", "hopper")
    biases = {one.label: np.array([mean_bias(rows, one.label, seed) for seed in one.seeds]) for one in curves}
    lines = []
    for one in sorted(curves, key=lambda one: -biases[one.label].mean()):
        returns = returns_at(one, BIAS_STEPS[-1], "last five")
        lines.append([one.label, len(one.seeds), mean_and_sd(biases[one.label]), mean_and_sd(returns)])
    return table(["Algorithm", "n", "Bias", "Return"], lines)


def movecar() -> str:
    lines = []
    for one in curves_in("movecar"):
        returns = one.values[:, -1]
        lines.append([one.label, len(returns), np.sum(returns >= MOVECAR_BEST), mean_and_sd(returns)])
    return table(["Algorithm", "n", "Seeds at the best return", "Return"], lines)


def landscapes() -> str:
    lines = []
    for path in sorted(HERE.glob("movecar/*/directions.csv")):
        rows = read_csv(path)
        baseline, softmax = (row["cloud"].split()[0] for row in rows[:2])
        link = f"[{baseline}, {softmax}](../benchmark/results/movecar/{path.parent.name}/landscape.png)"
        line = [link, path.parent.name.split("seed")[1]]
        for row in rows:
            line.append(", ".join(number(100 * float(row[kind])) for kind in ("descend", "ascend", "flat")))
        lines.append(line)
    return table(["Pair", "Seed", "Baseline's loss at φ₀", "Softmax run's at φ₁", "Softmax run's at φ₀"], lines)


WRITERS: list[Callable[[], str]] = [replication, lead, todays_tasks, worked_example, value_bias, movecar, landscapes]


def fill(page: Path) -> None:
    writers = {writer.__name__: writer for writer in WRITERS}

    def filled(place: re.Match) -> str:
        return f"<!-- {place[1]} -->\n\n{writers[place[1]]()}\n\n<!-- end -->"

    page.write_text(PLACE.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")
