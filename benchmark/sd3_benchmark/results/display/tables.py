"""Tables as CSV, Markdown and LaTeX, in which text stays text."""

import csv
import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder
from tabulate import tabulate

Row = dict[str, Any]
FORMULA = re.compile(r"^(?=\s*[=+\-@']|[\t\r])")
MARKDOWN_SYNTAX = re.compile(r"([\\`*_\[\]<>|$~&])")
# pylatexenc lets these pass, but the default font lacks the bar, and a row's `\\` would take the others for its own.
MORE_LATEX = {ord("|"): r"\textbar", ord("["): "{[}", ord("*"): "{*}"}
LATEX = UnicodeToLatexEncoder(
    conversion_rules=[UnicodeToLatexConversionRule(RULE_DICT, MORE_LATEX), "defaults"],
    unknown_char_warning=False,
)


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, and NaN an empty cell."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.7g}"
    return FORMULA.sub("'", value) if isinstance(value, str) else value


def as_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(csv_cell, row.values()) for row in rows)
    return text.getvalue().encode(errors="replace")


def write_csv(path: Path, rows: list[Row]) -> None:
    path.write_bytes(as_csv(rows))


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows of a file that `write_csv` wrote."""
    with path.open(newline="", encoding="utf-8") as file:
        return [{key: text.removeprefix("'") for key, text in row.items()} for row in csv.DictReader(file)]


@dataclass
class Number:
    """A cell that is set as mathematics."""

    value: str
    spread: str = ""
    remark: str = ""
    bold: bool = False


Cell = str | Number


def one_line(text: str) -> str:
    return " ".join(text.splitlines())


def markdown_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return MARKDOWN_SYNTAX.sub(r"\\\1", one_line(cell))
    number = f"{cell.value} ± {cell.spread}" if cell.spread else cell.value
    number = f"**{number}**" if cell.bold else number
    return f"{number} ({cell.remark})" if cell.remark else number


def latex_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return LATEX.unicode_to_latex(one_line(cell))
    number = rf"{cell.value} \pm {cell.spread}" if cell.spread else cell.value
    number = rf"{{\boldmath${number}$}}" if cell.bold else f"${number}$"
    return f"{number} ({cell.remark})" if cell.remark else number


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1  # these come first, and are set flush left

    def typeset(self, cell: Callable[[Cell], str], style: str) -> str:
        header = [cell(name) for name in self.header]
        rows = [[cell(value) for value in row] for row in self.rows]
        alignment = ["left" if i < self.text_columns else "right" for i in range(len(header))]
        return tabulate(rows, header, style, colalign=alignment, disable_numparse=True)

    def markdown(self) -> str:
        return f"{markdown_cell(self.caption)}\n\n{self.typeset(markdown_cell, 'pipe')}\n"

    def latex(self) -> str:
        """A `tabular` that needs no package, under its caption as a comment."""
        return f"% {latex_cell(self.caption)}\n{self.typeset(latex_cell, 'latex_raw')}\n"
