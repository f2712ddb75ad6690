"""PicoQuant T3 images, read as photons, histograms of delays, counts with trials, or pulses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pybernstop._checks import Integers, check_size
from pybernstop._extras import import_extra
from pybernstop.files.measurement import Calibration, Entries, Entry, Measurement, known_steps
from pybernstop.files.raster import Places, Raster

MAX_SIDE = 2**14
MAX_BINS = 256

_CHUNK = 2**16  # records decoded at a time
_MARKER_BITS = 8


@contextmanager
def open_ptu(path: Path) -> Iterator[Entries]:
    """``counts`` with their trials, ``photons``, ``photons_by_frame`` and ``histograms``."""
    with open_image(path) as image:
        by_frame = image.raster.complete_frames, *image.shape
        yield {
            "counts": Entry(image.shape, image.counts),
            "photons": Entry(image.shape, image.photons),
            "photons_by_frame": Entry(by_frame, partial(image.photons, by_frame=True)),
            "histograms": Entry((*image.shape, image.bins), image.histograms),
        }


@contextmanager
def open_image(path: Path) -> Iterator[T3Image]:
    """The image in a PTU file."""
    with import_extra("ptufile", "ptu").PtuFile(path) as file:
        tags = file.tags
        scanned = tags["Measurement_SubMode"] == 3 and tags.get("ImgHdr_Dimensions") in (3, 4)
        if not (file.is_t3 and scanned and "ImgHdr_PixX" in tags):
            raise ValueError("it is not a T3 image: T2 records, points and lines are not supported")
        markers = [tags.get(f"ImgHdr_{name}", 1) for name in ("LineStart", "LineStop", "Frame")]
        if not all(0 <= marker <= _MARKER_BITS for marker in markers):
            raise ValueError(f"its header is damaged: it numbers its markers {markers}")
        stored = (path.stat().st_size - file.record_offset) // 4
        if stored < file.number_records or not stored:
            raise ValueError(
                f"it is truncated: it has {stored:,} of {file.number_records:,} records"
            )
        yield T3Image(file, path)


class T3Image:
    """An open image. Frames are summed; several detectors, and several planes, make leading axes.

    ptufile decodes the records. Its images are not used, because they need all records in memory
    and follow the header even where the markers disagree with it.
    """

    def __init__(self, file: Any, path: Path):
        self.file, self._path, tags = file, path, file.tags
        planes = tags.get("ImgHdr_PixZ", 1) if tags["ImgHdr_Dimensions"] == 4 else 1
        shape = max(planes, 1), max(tags.get("ImgHdr_PixY", 1), 1), max(tags["ImgHdr_PixX"], 1)
        _check_shape(shape)
        masks = file.line_start_mask, file.line_stop_mask, file.frame_change_mask
        pieces, channels = [], set[Any]()
        for times, events in self._decode_events():
            pieces.append([times[events["marker"] & mask > 0] for mask in masks])
            channels |= set(np.flatnonzero(np.bincount(events["channel"].view(np.uint8))[:128]))
        starts, stops, frames = map(np.concatenate, zip(*pieces, strict=True))
        sine = tags.get("ImgHdr_SinCorrection", 0) / 100
        self.raster = Raster((starts, stops, frames), shape, file.is_bidirectional, sine)
        self.channels = sorted(channels) or [0]
        sizes = zip("CZYX", (len(self.channels), *self.raster.shape), strict=True)
        self._sizes = {axis: size for axis, size in sizes if size > 1 or axis in "YX"}
        self.shape = tuple(self._sizes.values())
        self._flat_shape = len(self.channels), len(self.raster.visits), shape[2]
        _check_shape(self.shape)
        self._factor, self.bins = _choose_binning(file.global_resolution, file.tcspc_resolution)

    def photons(self, *, by_frame: bool = False) -> Measurement:
        """Every photon of the complete frames, whatever its delay."""
        frames = self.raster.complete_frames if by_frame else 1
        photons = np.zeros((frames, *self._flat_shape), np.uint32)
        for frame, pixel, _ in self._place_complete_frames():
            np.add.at(photons.ravel(), frame % frames * photons[0].size + pixel, np.uint32(1))
        photons = photons.reshape(frames, *self.shape)
        if by_frame:
            interval = self.raster.interval * self.file.global_resolution
            return self._calibrate(photons, "T", interval=interval)
        return self._calibrate(photons[0])

    def histograms(self) -> Measurement:
        """The delays of those photons, in at most `MAX_BINS` bins that make up one period.

        They have trials only if no pulse gave two photons, as the correction for pile-up assumes.
        """
        total = self.photons()
        dtype = np.promote_types(np.uint16, np.min_scalar_type(total.values.max()))
        histograms = np.zeros((*self.shape, self.bins), dtype)
        for _, pixel, delay in self._place_complete_frames():
            index = pixel * self.bins + delay.astype(np.int64) // self._factor % self.bins
            np.add.at(histograms.ravel(), index, dtype.type(1))
        axes, steps = total.calibration.axes, total.calibration.steps
        width = 1e9 * self.file.global_resolution / self.bins
        _, repeats, reason = self._detections
        trials = None if reason or repeats else self._count_trials(complete=True)
        calibration = Calibration(axes + "H", {**steps, "H": (width, "ns")})
        return Measurement(histograms, trials, calibration)

    def counts(self) -> Measurement:
        """The counts of pulses with a detection, and the trials; or else only the photons."""
        counts, _, reason = self._detections
        if reason:
            return self.photons()
        return self._calibrate(
            counts.reshape(self.shape), trials=self._count_trials(complete=False)
        )

    def pulses(self, max_pulses: int) -> Measurement:
        """Whether each pulse gave a detection, for as many pulses as every pixel received."""
        if reason := self._detections[2]:
            raise ValueError(f"it cannot be replayed, because {reason}")
        dwell, visits = int(self.raster.spans.min()) // self.shape[-1], self.raster.visits
        if not visits.all():
            raise ValueError(f"it cannot be replayed: row {visits.argmin()} was never scanned")
        length = min(dwell * int(visits.min()), max_pulses)
        check_size("the record of pulses", (length, *self.shape))
        frames = np.zeros((length, *self._flat_shape), bool)
        for channel, places, _, _ in self._place_photons():
            pulse = self.raster.repeat[places.line] * dwell + places.pulse
            kept = (places.pulse < dwell) & (pulse < length)
            frames[pulse[kept], channel, places.row[kept], places.column[kept]] = True
        return self._calibrate(frames.reshape(length, *self.shape), "T")

    def _count_trials(self, *, complete: bool) -> Integers:
        trials = self.raster.trials(complete=complete)
        return np.tile(trials, (len(self.channels), 1)).reshape(self.shape)

    def _calibrate(
        self, values: Any, outer: str = "", trials: Any = None, interval: float = 0.0
    ) -> Measurement:
        """Add the axes and steps. `outer` is a leading axis, and `interval` the step of T in s."""
        axes, tags = outer + "".join(self._sizes), self.file.tags
        sizes = {axis: tags.get("ImgHdr_PixResol" + axis.strip("YX"), 0) for axis in "ZYX"}
        steps = {axis: (size, "µm") for axis, size in sizes.items() if axis in axes}
        steps["T"] = interval, "s"
        return Measurement(values, trials, Calibration(axes, known_steps(steps)))

    def _decode_events(self) -> Iterator[tuple[Integers, Any]]:
        """The pulse numbers and the decoded records, a piece at a time."""
        total, previous = self.file.number_records, 0
        for start in range(0, total, _CHUNK):
            # Decoded times restart with each piece, so pieces share one record to align them.
            shared = min(start, 1)
            offset = self.file.record_offset + 4 * (start - shared)
            count = min(_CHUNK, total - start) + shared
            events = self.file.decode_records(np.fromfile(self._path, "<u4", count, offset=offset))
            times = events["time"].astype(np.int64)
            times += shared * (previous - times[0])
            previous = times[-1]
            yield times[shared:], events[shared:]

    def _place_photons(self) -> Iterator[tuple[int, Places, Any, Integers]]:
        """Go through the photons, one piece of the file and one detector at a time.

        Each item has the detector's index, the photons' places, whether each photon is the first of
        its pulse, and their delays.
        """
        latest = [-1] * len(self.channels)
        for times, events in self._decode_events():
            for index, channel in enumerate(self.channels):
                if (own := np.flatnonzero(events["channel"] == channel)).size:
                    arrivals = times[own]
                    first = np.diff(arrivals, prepend=latest[index]) != 0
                    latest[index], places = arrivals[-1], self.raster.place(arrivals)
                    yield index, places, first[places.photon], events["dtime"][own[places.photon]]

    def _place_complete_frames(self) -> Iterator[tuple[Integers, Integers, Integers]]:
        """For the photons of complete frames: the frame, the flat pixel index and the delay."""
        for channel, places, _, delay in self._place_photons():
            frame = self.raster.repeat[places.line]
            kept, pixel = frame < self.raster.complete_frames, self._index_pixels(channel, places)
            yield frame[kept], pixel[kept], delay[kept]

    def _index_pixels(self, channel: int, places: Places) -> Integers:
        return (channel * self._flat_shape[1] + places.row) * self._flat_shape[2] + places.column

    @cached_property
    def _detections(self) -> tuple[Integers, bool, str | None]:
        """The number of pulses with a photon in each pixel, and whether any pulse had two.

        The third item is None, or the reason why photons cannot be assigned to pulses.
        """
        counts, repeats = np.zeros(self._flat_shape, np.int64), np.zeros(self._flat_shape, np.int64)
        if self.file.is_sinusoidal or self.raster.spans.min() < self.shape[-1]:
            return counts, False, "its pixels do not each have a steady dwell of one pulse or more"
        pulse_sum = 0
        for channel, places, first, _ in self._place_photons():
            pixel = self._index_pixels(channel, places)
            np.add.at(counts.ravel(), pixel[first], 1)
            np.add.at(repeats.ravel(), pixel[~first], 1)
            pulse_sum += int(places.pulse[first].sum())
        reason = _explain_invalid_pulses(counts, repeats, self.raster, pulse_sum)
        return counts, bool(repeats.any()), reason


def _check_shape(shape: tuple[int, ...]) -> None:
    check_size("the image", shape)
    if max(shape) > MAX_SIDE:
        raise ValueError(f"its shape is {shape}, more than the limit of {MAX_SIDE:,} a side")


def _choose_binning(period: float, resolution: float) -> tuple[int, int]:
    """How many of the instrument's bins to join, and how many joined bins make a period.

    All joined bins are equally wide, because unequal ones would put a ripple on the decay. Among
    the smallest factors, the one that divides the period most nearly is taken. Photons in the
    remainder wrap around.
    """
    native = period / resolution if resolution > 0 else 1
    least = max(math.ceil(round(native) / MAX_BINS), 1)
    factors = range(least, least + min(least // 4, 16) + 1)
    factor = min(factors, key=lambda factor: round(abs(math.remainder(native / factor, 1)), 1))
    return factor, max(round(native / factor), 1)


def _explain_invalid_pulses(
    counts: Integers, repeats: Integers, raster: Raster, pulse_sum: int
) -> str | None:
    """Why the pulse indices cannot be real, or None if they can.

    File converters that invent the indices put all photons of a pixel in one pulse, or in its first
    pulses. The margins allow for afterpulsing, and for brightness that varies within a pixel.
    """
    photons, trials = counts + repeats, np.maximum(raster.trials(), 1)
    by_chance = (photons - trials * (1 - (1 - 1 / trials) ** photons)).sum()
    if repeats.sum() > 2 * by_chance + 0.1 * photons.sum() + 10:
        return (
            f"its pulse indices cannot be real: {repeats.sum() / photons.sum():.0%} of the photons "
            "share a pulse with the one before"
        )
    if detections := int(counts.sum()):
        position = (pulse_sum / detections + 0.5) * raster.shape[2] / raster.spans.mean()
        if abs(position - 0.5) > 0.2 + 5 / math.sqrt(12 * detections):
            return "its pulse indices cannot be real: photons crowd at one end of each dwell"
    return None
