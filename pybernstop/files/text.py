"""Matrices written as text by programs, spreadsheets and people."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Floats
from pybernstop.files.measurement import Entries, Entry, Measurement

MAX_BYTES = 2**27
MAX_LINES = 2**21

_NUMBER = re.compile(r"[-+−]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_MISSING = r"#N/A|#[A-Z/0]+[!?]|N/?A|NULL|None|null|-+|\?"
_BLANK_OR_COMMENT = re.compile(rf'[\s,;|"`\x1a]*$|\s*(?!{_MISSING}|##+[,;\t])[#%]')
_TOKEN = re.compile(r'[^\s,;|"]+')
_SHORTEST_INDEX = 4  # fewer numbers in a row are easily a coincidence


class _Line(NamedTuple):
    number: int
    text: str


class _Layout(NamedTuple):
    delimiter: str | None  # None is any run of spaces
    margin: int  # empty columns on the left
    width: int


@contextmanager
def open_text(path: Path) -> Iterator[Entries]:
    """The file's one matrix."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes for text; use .npy")
    # Numbers are ASCII, so a letter that is lost here was in a title or is reported as a fault.
    matrix = parse(path.read_text(encoding="utf-8-sig", errors="replace"))
    yield {"matrix": Entry(matrix.shape, lambda: Measurement(matrix))}


def parse(text: str) -> Floats:
    """The matrix in `text`, without its titles, comments, header row and row labels.

    Examples
    --------
    >>> parse("Dark counts\\nleft;right\\n1;2,5\\n\\n3;4\\n")
    array([[1. , 2.5],
           [3. , 4. ]])
    """
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; if it is UTF-16 ('Unicode text'), save it as CSV")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"it has more than the limit of {MAX_LINES:,} lines for text; use .npy")
    numbered = map(_Line._make, enumerate(text.split("\n"), 1))
    lines = [line for line in numbered if not _BLANK_OR_COMMENT.match(line.text)]
    if not lines:
        raise ValueError("it is empty")
    layout = _layout(lines)
    body = list(dropwhile(lambda line: _is_heading(line, layout), lines))
    if 0 < len(body) < len(lines):
        _refuse_empty_column(lines[-len(body) - 1], body[0], layout)
    # pandas, R and ImageJ leave the corner empty above a column of row labels.
    corners = lines[: len(lines) - len(body) + 1][-2:]
    header = next((line for line in corners if _has_empty_corner(line, layout)), None)
    body = [line for line in body if line is not header]
    if not body:
        raise ValueError("it holds no rows of numbers")
    named = layout.width > 1 and all(_is_word(_cells(line, layout)[0]) for line in body)
    matrix = _numbers(body, layout, first=int(header is not None or named))
    if header is None:
        _refuse_index(matrix, f"the first row (line {body[0].number})", "column")
    if header is None and not named:
        _refuse_index(matrix.T, "the first column", "row")
    return matrix


def _cells(line: _Line, layout: _Layout) -> list[str]:
    """The cells of a line that is not blank, without the margin and the empty ones at its end."""
    if layout.delimiter is None:
        cells = line.text.replace('"', " ").split()
    elif '"' in line.text:
        cells = next(csv.reader([line.text], delimiter=layout.delimiter, skipinitialspace=True))
    else:
        cells = line.text.split(layout.delimiter)
    cells = [cell.strip() for cell in cells]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells if any(cells[: layout.margin]) else cells[layout.margin :] or [""]


def _layout(lines: list[_Line]) -> _Layout:
    """What most of the last lines agree on: titles come first, and one line may be faulty."""
    layouts = []
    for line in lines[:-10:-1]:
        delimiter = next((mark for mark in ";\t|," if mark in line.text.strip()), None)
        cells = _cells(line, _Layout(delimiter, 0, 0))
        if any(map(_NUMBER.fullmatch, cells)):
            width = len(list(dropwhile(lambda cell: not cell, cells)))
            layouts.append(_Layout(delimiter, len(cells) - width, width))
    if not layouts:
        raise ValueError("it does not end in numbers between commas, semicolons, tabs or spaces")
    common = mode(layouts)
    margin = min(layout.margin for layout in layouts if layout.delimiter == common.delimiter)
    return _Layout(common.delimiter, margin, common.width + common.margin - margin)


def _is_word(cell: str) -> bool:
    """Whether this is a name or a date, and not a number, a mistyped one or a missing one."""
    return bool(re.match(r"[^\W\d]|.*[^\W\d]{2}|\d+[-/:.]\d+[-/:.]\d", cell)) and not (
        _NUMBER.fullmatch(cell) or re.fullmatch(_MISSING, cell)
    )


def _is_heading(line: _Line, layout: _Layout) -> bool:
    """A line of names, or a title with a number or two, but never a row with a faulty cell."""
    cells = _cells(line, layout)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    tokens = _TOKEN.findall(line.text)
    if not any(map(_is_word, tokens)):
        return not re.search(r"[\w?]", line.text) and len(cells) != layout.width  # a ruled line
    return numbers == 0 or (len(cells) != layout.width and 2 * numbers <= len(cells) + 1)


def _has_empty_corner(line: _Line, layout: _Layout) -> bool:
    """A header whose first cell is empty and whose others are names, or count up from 0 or 1."""
    corner, *names = _cells(line, layout)
    counted = [[str(n) for n in range(start, start + len(names))] for start in (0, 1)]
    fits = not corner and len(names) == layout.width - 1 > 0
    return fits and (names in counted or all(map(_is_word, names)))


def _refuse_empty_column(header: _Line, row: _Line, layout: _Layout) -> None:
    """Empty cells at the ends of the rows are only padding if the header does not name them."""
    names = _cells(header, layout)
    if layout.delimiter and layout.width < len(names) <= row.text.count(layout.delimiter) + 1:
        raise ValueError(f"the column {names[layout.width]!r} (line {header.number}) is empty")


def _numbers(body: list[_Line], layout: _Layout, first: int) -> Floats:
    """The cells from column `first` on, or an error that names the first faulty one."""
    decimal = _decimal_mark(body, layout, first)
    values = array("d")
    for line in body:
        cells = _cells(line, layout)
        for column, cell in enumerate(cells[first:], first + layout.margin + 1):
            try:
                values.append(float(cell.replace(decimal, ".").replace("−", "-")))
            except ValueError:
                fault = f"holds {cell[:40]!r}, which is not a plain number" if cell else "is empty"
                raise ValueError(f"line {line.number}, column {column} {fault}") from None
        if len(cells) != layout.width:
            raise ValueError(
                f"line {line.number} has {len(cells)} values, but other lines have {layout.width}"
            )
    return np.frombuffer(values).reshape(len(body), -1)


def _decimal_mark(body: list[_Line], layout: _Layout, first: int) -> str:
    """The point or the comma. One that could as well mark thousands is refused."""

    def cells() -> Iterator[tuple[int, str]]:
        return ((line.number, cell) for line in body for cell in _cells(line, layout)[first:])

    for mark in ".,":
        quoted = '"' if mark == layout.delimiter else mark
        if not any(quoted in line.text for line in body):
            continue
        doubtful, thousands = None, re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+")
        for number, cell in cells():
            if thousands.fullmatch(cell):
                doubtful = doubtful or f"{cell!r} on line {number}"
            elif mark in cell:
                return mark
        if doubtful is None:
            continue
        # Points group thousands only where commas are decimal, and so do not part the cells.
        continental = layout.delimiter in (";", "\t") and any("." not in c for _, c in cells())
        if mark == "." and not continental:
            break
        raise ValueError(
            f"{doubtful} could be thousands or a fraction; save the numbers without thousands "
            "separators, and fractions with other than three decimals"
        )
    return "."


def _refuse_index(matrix: Floats, where: str, what: str) -> None:
    """Refuse a first row that counts up from 0 or 1, unless the matrix goes on as a ramp."""
    if len(matrix) < 2 or matrix.shape[1] < _SHORTEST_INDEX or matrix[0, 0] not in (0, 1):
        return
    counts_up = (matrix[:2, 1:] == matrix[:2, :-1] + 1).all(axis=1)
    if counts_up[0] and not counts_up[1]:
        raise ValueError(
            f"{where} counts up from {matrix[0, 0]:g}, so it could be {what} numbers or data; "
            "delete it or, if it is data, save the matrix as .npy or TIFF"
        )
