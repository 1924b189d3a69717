"""Arrange a comparison's numbers as papers print them."""

import math
from collections import defaultdict

from sd3_benchmark.results.display.tables import Cell, Number, Row, Table
from sd3_benchmark.results.stats import BAND_NAMES, Band

SIGNIFICANT_DIGITS = 3


def decimals_for(values: list[float]) -> int:
    largest = max(map(abs, values))
    return max(0, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(largest))) if largest else 0


def fixed(value: float, decimals: int) -> str:
    return "" if math.isnan(value) else f"{value:z.{decimals}f}"


def mean_and_spread(row: Row, band: Band, decimals: int) -> Number:
    spread = row["ci_high"] - row["mean"] if band == "ci" else row[band]
    return Number(fixed(row["mean"], decimals), fixed(spread, decimals))


def shared(rows: list[Row], key: str) -> str:
    """The value that all rows have, or nothing."""
    values = {row[key] for row in rows}
    return str(values.pop()) if len(values) == 1 else ""


def envs_by_labels(caption: str, rows: list[Row], numbers: list[Number], labels: list[str], sign: int) -> Table:
    """A line per environment, with its best number in bold unless all tie or its runs differ in length."""
    rows_by_env = defaultdict(list)
    numbers_by_env: dict[str, dict[str, Number]] = defaultdict(dict)
    for row, number in zip(rows, numbers, strict=True):
        rows_by_env[row["env"]].append(row)
        numbers_by_env[row["env"]][row["algorithm"]] = number

    lines: list[list[Cell]] = []
    for env, here in rows_by_env.items():
        cells = numbers_by_env[env]
        step = shared(here, "step")
        n = shared(here, "n")
        merits = {sign * float(cell.value) for cell in cells.values()}
        for row in here:
            cell = cells[row["algorithm"]]
            cell.bold = bool(step) and len(merits) > 1 and sign * float(cell.value) == max(merits)
            remarks = ["" if step else f"at {row['step']}", "" if n else f"n = {row['n']}"]
            cell.remark = ", ".join(filter(None, remarks))
        lines.append([env, step, n, *(cells.get(label, "") for label in labels)])
    header = ["Environment", "Steps", "n", *labels]
    kept = [i for i in range(len(header)) if any(line[i] for line in lines)]
    return Table(caption, [header[i] for i in kept], [[line[i] for i in kept] for line in lines])


def finals(rows: list[Row], labels: list[str], measure: str, band: Band, sign: int) -> Table:
    means = defaultdict(list)
    for row in rows:
        means[row["env"]].append(row["mean"])
    numbers = [mean_and_spread(row, band, decimals_for(means[row["env"]])) for row in rows]
    caption = f"{measure}: mean ± {BAND_NAMES[band]} over n seeds. The best mean is bold."
    return envs_by_labels(caption, rows, numbers, labels, sign)


def solved(rows: list[Row], labels: list[str], threshold: float) -> Table:
    numbers = [Number(fixed(row["solved_percent"], 0)) for row in rows]
    return envs_by_labels(f"Percentage of the seeds that reach {threshold:g}.", rows, numbers, labels, 1)


def beside_the_paper(rows: list[Row], band: Band) -> Table:
    lines: list[list[Cell]] = []
    for row in rows:
        numbers = [mean_and_spread(row, band, 0), Number(fixed(row["paper"], 0))]
        lines.append([row["env"], row["algorithm"], str(row["step"]), str(row["n"]), *numbers])
    caption = f"Evaluation return, smoothed as in the paper. Ours is the mean ± {BAND_NAMES[band]} over n seeds."
    return Table(caption, ["Environment", "Algorithm", "Steps", "n", "Ours", "The paper"], lines, text_columns=2)


def with_interval(row: Row, key: str) -> list[Cell]:
    interval = "" if math.isnan(row["ci_low"]) else f"{fixed(row['ci_low'], 2)} to {fixed(row['ci_high'], 2)}"
    return [Number(fixed(row[key], 2)), interval]


def interquartile_means(rows: list[Row]) -> Table:
    lines = [[row["algorithm"], str(row["environments"]), str(row["n"]), *with_interval(row, "iqm")] for row in rows]
    header = ["Algorithm", "Environments", "Runs", "IQM", "95% interval"]
    return Table("Interquartile mean of the normalised scores.", header, lines)


def improvements(rows: list[Row]) -> Table:
    lines = [[row["algorithm"], row["over"], *with_interval(row, "probability")] for row in rows]
    header = ["Algorithm", "Over", "Probability", "95% interval"]
    return Table("Probability of improvement.", header, lines, text_columns=2)
