"""When two scripts are the same code, and whether a script is one of ours as released."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

RELEASES = Path(__file__).with_name("released.txt")


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def meaning(node: Any) -> Iterator[str]:
    """A syntax tree as words. Unlike `ast.dump`, this leaves out the unused fields that each new Python adds."""
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value or name == "value":  # the constants 0, False and None differ
                yield name
                yield from meaning(value)
        yield "end"
    elif isinstance(node, list):
        for item in node:
            if not is_docstring(item):
                yield from meaning(item)
    else:
        yield ascii(node)


@cache
def fingerprint(source: bytes) -> str:
    """A short hash of what a script does. Comments, docstrings, layout and line endings don't count."""
    try:
        content = " ".join(meaning(ast.parse(source))).encode()
    except SyntaxError, ValueError:
        content = source
    return hashlib.sha256(content).hexdigest()[:12]


@cache
def releases() -> dict[str, str]:
    """The file name of each released script, by its fingerprint."""
    return dict(line.split() for line in RELEASES.read_text().splitlines())


def is_released(source: bytes) -> bool:
    return fingerprint(source) in releases()


def identity(source: bytes) -> str:
    """Equal for the same code. Every release of one of our scripts is the same code, and goes by its file name."""
    return releases().get(fingerprint(source), fingerprint(source))
