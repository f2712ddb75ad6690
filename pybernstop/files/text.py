"""Matrices written as text by programs, spreadsheets and people."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from statistics import mode

import numpy as np

from pybernstop._checks import Floats
from pybernstop.files.measurement import Entries, Entry, Measurement

MAX_BYTES = 2**27
MAX_LINES = 2**21

_NUMBER = re.compile(r"(?ai:[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?))")
_MISSING = r"#N/A|#[A-Z/0]+[!?]|N/?A|NULL|None|null|-+|\?"
_BLANK_OR_COMMENT = re.compile(rf'[\s,;|"`\x1a]*$|\s*(?!{_MISSING}|##+[,;\t])[#%]')
# A name or a date, and not a number, a mistyped one or a missing one.
_WORD = re.compile(rf"(?!({_MISSING}|{_NUMBER.pattern})$)([^\W\d]|.*[^\W\d]{{2}}|(\d+[-/:.]){{2}})")


@contextmanager
def open_text(path: Path) -> Iterator[Entries]:
    """The file's one matrix."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes for text; use .npy")
    try:
        matrix = parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save UTF-16 or other text as CSV UTF-8") from None
    yield {"matrix": Entry(matrix.shape, lambda: Measurement(matrix))}


def parse(text: str) -> Floats:
    """The matrix in `text`, without its titles, comments, header row and row labels.

    Examples
    --------
    >>> parse("Dark counts\\nleft;right\\n1;2,5\\n\\n3;4\\n")
    array([[1. , 2.5],
           [3. , 4. ]])
    """
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"it has more than the limit of {MAX_LINES:,} lines for text; use .npy")
    numbered = enumerate(text.replace("−", "-").split("\n"), 1)
    lines = {number: line for number, line in numbered if not _BLANK_OR_COMMENT.match(line)}
    separator, margin, width = _find_layout([*lines.values()][-9:])
    rows = {
        n: _join_with_tabs(line, separator).removeprefix("\t" * margin) for n, line in lines.items()
    }
    header: list[str] = []
    for number, row in [*rows.items()]:
        if not _is_heading(row.split("\t"), width):
            break
        header, top = rows.pop(number).split("\t"), number
    if not rows:
        raise ValueError("it holds no rows of numbers")
    if separator != " " and width < len(header) <= lines[min(rows)].count(separator) + 1 - margin:
        raise ValueError(f"the column {header[width]!r} (line {top}) is empty")
    # pandas, R and ImageJ leave the corner empty above a column of row labels.
    empty_corner = len(header) == width > 1 and not header[0]
    labelled = empty_corner or (
        width > 1 and all(_WORD.match(r.split("\t")[0]) for r in rows.values())
    )
    if labelled:
        rows = {number: row.partition("\t")[2] for number, row in rows.items()}
    matrix = _parse_numbers(rows, width - labelled, separator, margin + labelled + 1)
    if {"x", "y"} <= {name.lower() for name in header} or _lists_pixels(matrix):
        raise ValueError("it lists pixels by their x and y; save the image itself as a matrix")
    if not empty_corner:
        _refuse_index(matrix, f"the first row (line {min(rows)})")
    if not labelled:
        _refuse_index(matrix.T, "the first column")
    return matrix


def _join_with_tabs(line: str, separator: str) -> str:
    """The cells of a line between single tabs, without the empty ones at its end."""
    if separator == " ":
        return "\t".join(line.replace('"', " ").split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return "\t".join(map(str.strip, cells)).rstrip()


def _find_layout(last: list[str]) -> tuple[str, int, int]:
    """The separator, the empty columns on the left and the width of most of the `last` lines."""
    signs = (next((sign for sign in ";\t|," if sign in line.strip()), " ") for line in last)
    split = [(sign, _join_with_tabs(line, sign)) for sign, line in zip(signs, last, strict=True)]
    rows = [(sign, row) for sign, row in split if any(map(_NUMBER.fullmatch, row.split("\t")))]
    if not rows:
        raise ValueError("it does not end in numbers, or it is empty")
    separator, tabs = mode((sign, row.count("\t")) for sign, row in reversed(rows))
    margin = min(len(row) - len(row.lstrip("\t")) for _, row in rows)
    return separator, margin, tabs + 1 - margin


def _is_heading(cells: list[str], width: int) -> bool:
    """Whether a row is a header, a title or a line of dashes, and not data with a faulty cell."""
    tokens = re.findall(r'[^\s,;|"]+', " ".join(cells))
    if not any(map(_WORD.match, tokens)):
        column_numbers = ([str(start + n) for n in range(width - 1)] for start in (0, 1))
        is_divider = len(cells) != width and not re.search(r"[\w?]", "".join(cells))
        return is_divider or (not cells[0] and cells[1:] in column_numbers)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return numbers == 0 or (len(cells) != width and 2 * numbers <= len(cells) + 1)


def _parse_numbers(rows: dict[int, str], width: int, separator: str, first_column: int) -> Floats:
    """The cells as numbers, or an error that names the first faulty one."""
    decimal = _find_decimal_sign(rows, separator)
    with suppress(ValueError):
        if all(rows.values()):  # loadtxt would pass over an empty one
            plain = (row.replace(decimal, ".") for row in rows.values())
            return np.loadtxt(plain, delimiter="\t", comments=None, ndmin=2)
    for number, row in rows.items():
        for column, cell in enumerate(cells := row.split("\t"), first_column):
            if not _NUMBER.fullmatch(cell) or ("," in cell and decimal != ","):
                fault = f"holds {cell[:40]!r}, which is not a plain number" if cell else "is empty"
                raise ValueError(f"line {number}, column {column} {fault}")
        if len(cells) != width:
            raise ValueError(f"line {number} has {len(cells)} values, but other lines have {width}")
    raise ValueError("it holds a cell that is not a plain number")


def _find_decimal_sign(rows: dict[int, str], separator: str) -> str:
    """The decimal point or comma. It is refused if it could also be a thousands separator."""
    for sign in ".,":
        thousands = re.compile(rf"[-+]?[1-9]\d{{0,2}}([{sign}]\d{{3}})+")
        holding = [(number, row) for number, row in rows.items() if sign in row]
        cells = ((n, cell) for n, row in holding for cell in row.split("\t") if sign in cell)
        if not (first := next(cells, None)):
            continue
        if not all(thousands.fullmatch(cell) for _, cell in chain([first], cells)):
            return sign
        # Points separate thousands only where the comma is the decimal sign. Such files have
        # semicolons or tabs between cells, and numbers below 1000 have no point.
        whole = any(row.count(".") <= row.count("\t") for row in rows.values())
        if sign == "," or (separator in ";\t" and whole):
            raise ValueError(
                f"{first[1]!r} on line {first[0]} could be thousands or a fraction; save numbers "
                "without thousands separators, and fractions with other than three decimals"
            )
    return "."


def _lists_pixels(matrix: Floats) -> bool:
    """Whether the first two columns go through every point of a grid, of 3 by 3 or more."""
    sides = [len(np.unique(column)) for column in matrix.T[:2]]
    fills = matrix.shape[1] > 2 and min(sides) > 2 and sides[0] * sides[1] == len(matrix)
    return fills and len(np.unique(matrix[:, :2], axis=0)) == len(matrix)


def _refuse_index(matrix: Floats, where: str) -> None:
    """Refuse a first row of four or more that counts up from 0 or 1, unless the next counts up."""
    counts_up = (matrix[:2, 1:] == matrix[:2, :-1] + 1).all(axis=1).tolist()
    if matrix.shape[1] > 3 and matrix[0, 0] in (0, 1) and counts_up == [True, False]:
        raise ValueError(
            f"{where} counts up from {matrix[0, 0]:g}, so it could be an index or data; "
            "delete it or, if it is data, save the matrix as .npy or TIFF"
        )
