"""PicoQuant T3 images: photons, pulses with a detection, and the record of every pulse."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pybernstop._checks import Integers, check_size
from pybernstop.files.extras import import_extra
from pybernstop.files.measurement import Calibration, Entries, Entry, Measurement
from pybernstop.files.raster import Places, Raster

MAX_SIDE = 2**14

_CHUNK = 2**19  # records decoded at a time
_MARKER_BITS = 8


@contextmanager
def open_ptu(path: Path) -> Iterator[Entries]:
    """``counts`` with their trials, ``photons`` and ``photons_by_frame``."""
    with open_image(path) as image:
        yield {
            "counts": Entry(image.shape, image.counts),
            "photons": Entry(image.shape, image.photons),
            "photons_by_frame": Entry(
                (image.file.shape[0], *image.shape), partial(image.photons, by_frame=True)
            ),
        }


@contextmanager
def open_image(path: Path) -> Iterator[T3Image]:
    """The image in a PTU file."""
    with import_extra("ptufile", "ptu").PtuFile(path) as file:
        if not (file.is_t3 and file.is_image):
            raise ValueError("it is not a T3 image: T2 records, points and lines are not supported")
        markers = [
            file.tags.get(f"ImgHdr_{name}", 1) for name in ("LineStart", "LineStop", "Frame")
        ]
        if not all(0 <= marker <= _MARKER_BITS for marker in markers):
            raise ValueError(f"its header is damaged: it numbers its markers {markers}")
        held = (path.stat().st_size - file.record_offset) // 4
        if held < file.number_records or not held:
            raise ValueError(f"it is truncated: it has {held:,} of {file.number_records:,} records")
        file.read_records(memmap=True)  # the file object keeps this map for every later call
        yield T3Image(file)


class T3Image:
    """An open image. Frames are summed, and several detectors make a leading axis."""

    def __init__(self, file: Any):
        self.file, self.channels = file, file.active_channels or (0,)
        self._whole = len(self.channels), file.lines_in_frame, file.pixels_in_line
        self.shape: tuple[int, ...] = self._whole[len(self.channels) == 1 :]
        check_size("the image", self.shape)
        if max(self.shape) > MAX_SIDE:
            raise ValueError(
                f"its shape is {self.shape}, more than the limit of {MAX_SIDE:,} a side"
            )

    def photons(self, *, by_frame: bool = False) -> Measurement:
        """Every photon of the complete frames, whatever its delay."""
        if not self.file.number_lines:
            raise ValueError("it has no line markers")
        decode = partial(self.file.decode_image, frame=None if by_frame else -1, dtime=-1)
        planes = [decode(channel=c - self.channels[0], dtype=np.uint32) for c in self.channels]
        photons = np.stack(planes, axis=1).reshape(-1, *self.shape)
        return self._measurement(photons if by_frame else photons[0], "T" * by_frame)

    def counts(self) -> Measurement:
        """The pulses with a detection, and their trials; or, if pulses are unknown, the photons."""
        counts, doubt = self._detections
        if doubt:
            return self.photons()
        trials = np.broadcast_to(self._raster.trials(), self.shape).copy()
        return self._measurement(counts.reshape(self.shape), trials=trials)

    def pulses(self, max_pulses: int) -> Measurement:
        """Whether each pulse gave a detection, for as many pulses as every pixel received."""
        if doubt := self._detections[1]:
            raise ValueError(f"it cannot be replayed, because {doubt}")
        dwell, visits = int(self._raster.dwell.min()), self._raster.visits
        if not visits.all():
            raise ValueError(f"it cannot be replayed: row {visits.argmin()} was never scanned")
        length = min(dwell * int(visits.min()), max_pulses)
        check_size("the record of pulses", (length, *self.shape))
        frames = np.zeros((length, *self._whole), bool)
        for channel, places, _ in self._places():
            pulse = places.visit * dwell + places.pulse
            kept = (places.pulse < dwell) & (pulse < length)
            frames[pulse[kept], channel, places.row[kept], places.column[kept]] = True
        return self._measurement(frames.reshape(length, *self.shape), "T")

    def _measurement(self, values: Any, outer: str = "", trials: Any = None) -> Measurement:
        size = self.file.tags.get("ImgHdr_PixResol", 0)
        steps = dict.fromkeys("XY", (size, "µm")) if 0 < size < math.inf else {}
        return Measurement(values, trials, Calibration(outer + "CYX"[-len(self.shape) :], steps))

    def _events(self) -> Iterator[tuple[Integers, Any]]:
        """The pulse numbers and the decoded records, a piece at a time."""
        records, previous = self.file.read_records(), 0
        for start in range(0, records.size, _CHUNK):
            # The decoder's clock restarts with each piece; one shared record sets it right.
            shared = min(start, 1)
            events = self.file.decode_records(records[start - shared : start + _CHUNK])
            times = events["time"].astype(np.int64)
            times += shared * (previous - times[0])
            previous = times[-1]
            yield times[shared:], events[shared:]

    @cached_property
    def _raster(self) -> Raster:
        file = self.file
        masks = file.line_start_mask, file.line_stop_mask, file.frame_change_mask
        pieces = [
            [t[events["marker"] & mask > 0] for mask in masks] for t, events in self._events()
        ]
        starts, stops, frames = map(np.concatenate, zip(*pieces, strict=True))
        shape = self._whole[1:]
        return Raster(starts, stops, frames, shape, file.global_line_time, file.is_bidirectional)

    def _places(self) -> Iterator[tuple[int, Places, Places]]:
        """For each detector, the first photons of their pulses, and those that followed one."""
        latest = [-1] * len(self.channels)
        for times, events in self._events():
            for index, channel in enumerate(self.channels):
                arrivals = times[events["channel"] == channel]
                if arrivals.size:
                    first = np.diff(arrivals, prepend=latest[index]) != 0
                    latest[index] = arrivals[-1]
                    place = self._raster.place
                    yield index, place(arrivals[first]), place(arrivals[~first])

    @cached_property
    def _detections(self) -> tuple[Integers, str | None]:
        """The pulses with a detection in each pixel, and any reason not to believe in them."""
        counts, repeats = np.zeros(self._whole, np.int64), np.zeros(self._whole, np.int64)
        if self.file.is_sinusoidal or not self._raster.dwell.all():
            return counts, "its pixels do not each have a steady dwell of one pulse or more"
        pulse_sum = 0
        for channel, first, later in self._places():
            np.add.at(counts[channel], (first.row, first.column), 1)
            np.add.at(repeats[channel], (later.row, later.column), 1)
            pulse_sum += int(first.pulse.sum())
        return counts, _doubt(counts, repeats, self._raster, pulse_sum)


def _doubt(counts: Integers, repeats: Integers, raster: Raster, pulse_sum: int) -> str | None:
    """Why the pulse indices cannot be real. Converters make them up, in one of two ways.

    The margins are wide enough for afterpulsing, and for brightness that varies within a pixel.
    """
    photons, trials = counts + repeats, np.maximum(raster.trials(), 1)
    by_chance = (photons - trials * (1 - (1 - 1 / trials) ** photons)).sum()
    if repeats.sum() > 2 * by_chance + 0.1 * photons.sum() + 10:
        return (
            f"its pulse indices cannot be real: {repeats.sum() / photons.sum():.0%} of the photons "
            "share a pulse with the one before"
        )
    if detections := int(counts.sum()):
        position = (pulse_sum / detections + 0.5) / raster.dwell.mean()
        if abs(position - 0.5) > 0.2 + 5 / math.sqrt(12 * detections):
            return "its pulse indices cannot be real: photons crowd at one end of each dwell"
    return None
