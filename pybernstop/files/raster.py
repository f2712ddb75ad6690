"""Placing time-tagged photons in the pixels and pulses of a raster scan."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pybernstop._checks import Integers


class Places(NamedTuple):
    """The line, row and column of each photon, and its pulse, counted from the pixel's start."""

    photon: Integers  # the index among the given photons, some of which came between lines
    line: Integers
    row: Integers
    column: Integers
    pulse: Integers


class Raster:
    """The lines of a scan. All times are numbers of laser pulses.

    The lines are taken from the markers, because the header's dwell is rounded and its height may
    be wrong.

    Parameters
    ----------
    markers
        The times of the line-start, line-stop and frame markers.
    shape
        The planes, rows and columns in the header. Frames go through the planes in turn.
    bidirectional
        Whether odd rows run from right to left.
    sine
        The fraction of its amplitude that a resonant mirror uses; 0 for a steady speed.

    Attributes
    ----------
    spans
        The duration of each line. A line is one sweep of the beam along a row of the image.
    repeat
        For each line, how often its row was scanned before.
    visits
        How often each row was scanned. The rows of all planes are numbered in one sequence.
    complete_frames
        The number of complete frames or volumes, which is at least 1.
    interval
        The pulses from the start of one frame or volume to that of the next, or else its duration.
    """

    def __init__(
        self,
        markers: tuple[Integers, Integers, Integers],
        shape: tuple[int, int, int],
        bidirectional: bool,
        sine: float,
    ):
        (starts, stops, frames), (planes, height, width) = markers, shape
        next_stop = np.searchsorted(stops, starts, "right")
        finished = next_stop < stops.size
        if not finished.any():
            raise ValueError("it has no complete line between line markers")
        starts, spans = starts[finished], stops[next_stop[finished]] - starts[finished]
        # A line whose length is off by over 10% lacks a marker, or was cut short.
        typical = int(np.median(spans))
        spans = np.where(abs(spans - typical) <= 0.1 * typical, spans, typical)
        spans[:-1] = np.minimum(spans[:-1], np.diff(starts).clip(1))
        rows, usual = _assign_rows(starts, frames, height)
        frame = np.cumsum(rows == 0) - 1
        lengths, height = np.bincount(frame), max(height, int(rows.max()) + 1)
        partial_start = int(lengths[0] < usual and planes == 1)  # recording began at an unknown row
        self.complete_frames = max(
            (len(lengths) - partial_start - int(lengths[-1] < usual)) // planes, 1
        )
        kept = frame >= partial_start
        self.shape, self._sine = (planes, height, width), sine
        self._starts, self.spans = starts[kept], spans[kept]
        self._rows = (frame % planes * height + rows)[kept]
        self.repeat = _count_earlier(self._rows)
        self.visits = np.bincount(self._rows, minlength=planes * height)
        firsts = self._starts[self._rows == 0]
        duration = self._starts[-1] + self.spans[-1] - self._starts[0]
        self.interval = float(np.median(np.diff(firsts)) if len(firsts) > 1 else duration)
        self._reversed = np.tile(np.arange(height) % 2 > 0, planes) & bidirectional

    def trials(self, *, complete: bool = False) -> Integers:
        """The pulses that each pixel received in all or in `complete` frames, at a steady speed."""
        (spans, kind), width = np.unique(self.spans, return_inverse=True), self.shape[2]
        lines = np.zeros((len(self.visits), len(spans)))
        np.add.at(lines, (self._rows, kind), self.repeat < self.complete_frames if complete else 1)
        dwell = np.diff(-(-np.outer(spans, np.arange(width + 1)) // width))
        trials = (lines @ dwell).astype(np.int64)
        return np.where(self._reversed[:, None], trials[:, ::-1], trials)

    def place(self, times: Integers) -> Places:
        """The places of the photons at rising `times`, without those that came between lines."""
        first, last = np.searchsorted(self._starts, times[[0, -1]], "right")
        lines, width = np.arange(max(first - 1, 0), last), self.shape[2]
        begin = np.searchsorted(times, self._starts[lines])
        in_line = np.searchsorted(times, self._starts[lines] + self.spans[lines]) - begin
        inside = np.arange(in_line.sum()) + np.repeat(
            begin - (np.cumsum(in_line) - in_line), in_line
        )
        line = np.repeat(lines, in_line)
        row, span, offset = self._rows[line], self.spans[line], times[inside] - self._starts[line]
        column, excess = np.divmod(offset * width, span)
        if self._sine:
            position = np.sin((2 * offset / span - 1) * math.asin(self._sine)) / self._sine
            column = ((position + 1) * width / 2).astype(np.int64).clip(0, width - 1)
        np.subtract(width - 1, column, out=column, where=self._reversed[row])
        return Places(inside, line, row, column, excess // width)


def _assign_rows(starts: Integers, frames: Integers, height: int) -> tuple[Integers, int]:
    """The row of each line, and the number of lines that a complete frame has."""
    frame = np.searchsorted(frames, starts, "right")
    rows, lengths = _count_earlier(frame), np.unique(frame, return_counts=True)[1]
    usual = int(np.median(lengths[1:-1]) if len(lengths) > 2 else lengths.max())
    # Twice the lines of a frame, without a marker between them, are two frames.
    period = max(height, usual) if frames.size else height
    rows = np.where(np.repeat(lengths, lengths) >= 2 * period, rows % period, rows)
    return rows, min(usual, int(rows.max()) + 1)


def _count_earlier(keys: Integers) -> Integers:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(keys.size) - np.searchsorted(keys[order], keys[order])
    return rank
