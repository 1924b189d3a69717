"""Tables as CSV, Markdown and LaTeX, in which text stays text."""

import csv
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
FORMULA = re.compile(r"^(?=\s*[=+\-@']|[\t\r])")
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}


def write_csv(path: Path, rows: list[Row]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, and NaN an empty cell."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.7g}"
        return FORMULA.sub("'", value) if isinstance(value, str) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([rows[0], *(map(cell, row.values()) for row in rows)])


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [{key: text.removeprefix("'") for key, text in row.items()} for row in csv.DictReader(file)]


def markdown(rows: list[Row]) -> str:
    def line(cells: Iterable[Any]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]<>|$~&])", r"\\\1", " ".join(str(cell).splitlines())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(rows[0]) + line(["---"] * len(rows[0])) + "".join(line(row.values()) for row in rows)


def latex(rows: list[Row]) -> str:
    def line(cells: Iterable[Any]) -> str:
        return " & ".join(str(cell).translate(str.maketrans(LATEX)) for cell in cells) + " \\\\\n"

    head, body = line(rows[0]), "".join(line(row.values()) for row in rows)
    return f"\\begin{{tabular}}{{{'l' * len(rows[0])}}}\n\\hline\n{head}\\hline\n{body}\\hline\n\\end{{tabular}}\n"
