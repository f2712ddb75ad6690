"""Placing time-tagged photons in the pixels and pulses of a raster scan."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pybernstop._checks import Integers


class Places(NamedTuple):
    """Where photons fell: the pixel, the earlier visits to it, and the pulse within this visit."""

    row: Integers
    column: Integers
    visit: Integers
    pulse: Integers


class Raster:
    """The lines of a scan. All times are numbers of laser pulses.

    Parameters
    ----------
    starts, stops, frames
        The times of the markers that begin lines, end lines and part frames.
    shape
        The rows and columns of a frame.
    line_time
        The nominal length of a line. Markers that say less overrule it.
    bidirectional
        Whether odd rows run from right to left.

    Attributes
    ----------
    visits
        How often each row was scanned.
    dwell
        The pulses of one visit, for each pixel along a line. They differ by one at most.
    """

    def __init__(
        self,
        starts: Integers,
        stops: Integers,
        frames: Integers,
        shape: tuple[int, int],
        line_time: int,
        bidirectional: bool,
    ):
        self.shape, self._bidirectional = shape, bidirectional
        next_stop = np.searchsorted(stops, starts, "right")
        finished = next_stop < stops.size
        if not finished.any():
            raise ValueError("it has no complete line between line markers")
        starts, ends = starts[finished], stops[next_stop[finished]]
        self._span = min(line_time, int(np.median(ends - starts)))
        self._edges = -(-np.arange(shape[1] + 1) * self._span // shape[1])
        frame = np.searchsorted(frames, starts, "right")
        rows = _rank(frame)
        kept = rows < shape[0]
        if np.count_nonzero(frame == frame[0]) <= rows[kept].max():
            kept &= frame != frame[0]  # recording began in mid-frame, at an unknown row
        self._starts, self._rows = starts[kept], rows[kept]
        self._visit = _rank(self._rows)
        self.visits, self.dwell = np.bincount(self._rows, minlength=shape[0]), np.diff(self._edges)

    def trials(self) -> Integers:
        """The pulses that each pixel received in all."""
        trials = np.outer(self.visits, self.dwell)
        if self._bidirectional:
            trials[1::2] = trials[1::2, ::-1]
        return trials

    def place(self, times: Integers) -> Places:
        """The places of the photons at `times`, leaving out those that came between lines."""
        line = np.searchsorted(self._starts, times, "right") - 1
        offset = times - self._starts[line]
        inside = (line >= 0) & (offset < self._span)
        line, offset = line[inside], offset[inside]
        row, column = self._rows[line], offset * self.shape[1] // self._span
        pulse = offset - self._edges[column]
        if self._bidirectional:
            column = np.where(row % 2, self.shape[1] - 1 - column, column)
        return Places(row, column, self._visit[line], pulse)


def _rank(keys: Integers) -> Integers:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(keys.size) - np.searchsorted(keys[order], keys[order])
    return rank
