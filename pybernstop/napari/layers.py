"""Turning measurements into napari's layers, and layers back into measurements.

A layer's own properties hold the names and steps of its axes, so that a user can correct them. Its
``metadata`` hold the index of its ``channel``, and that channel's ``measurement``, which has the
trials, the background and the period.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from napari.utils.notifications import show_error

import pybernstop as bs
from pybernstop._checks import check_size
from pybernstop.files.measurement import COLOUR_REFUSAL, brightest_colour
from pybernstop.files.reading import list_images
from pybernstop.files.units import LENGTHS, TIMES, unit_symbol
from pybernstop.inputs.axes import letters_of

Layer: TypeAlias = tuple[Any, dict[str, Any], str]  # napari's form: data, properties and type


def get_reader(path: str | list[str]) -> Callable[[str], object] | None:
    """The function that opens a file. Several files cannot be opened as one stack."""
    return read_layers if isinstance(path, str) else None


def read_layers(path: str) -> list[Layer] | list[tuple[None]]:
    """Each image in a file. If it cannot be read, napari shows why and adds no layer."""
    try:
        names, stem = list_images(path), Path(path).stem
        return [make_layer(bs.read(path, x), f"{stem} {x}" if names[1:] else stem) for x in names]
    except (ValueError, OSError, ImportError, MemoryError) as error:
        show_error(str(error))
        return [(None,)]


def simulate_sample() -> list[Layer]:
    """The Shepp-Logan phantom at up to 8 photons a pixel, with lifetimes from 1.5 to 3.5 ns."""
    phantom = bs.shepp_logan(192)[..., None]
    step = 12.5 / 64  # ns, for 64 bins in the period of an 80 MHz laser
    decays = np.exp(-step * np.arange(64) / np.interp(phantom, [0.2, 0.3, 1], [2.5, 3.5, 1.5]))
    found = bs.Measurement(
        bs.simulate_counts(8 * phantom * decays / decays.sum(-1, keepdims=True), rng=0),
        calibration=bs.Calibration("YXH", {"Y": (0.2, "µm"), "X": (0.2, "µm"), "H": (step, "ns")}),
    )
    return [make_layer(found, "phantom")]


def make_layer(found: bs.Measurement, name: str) -> Layer:
    """An image, which napari splits into a layer for each channel. Histograms are summed."""
    calibration = found.calibration.without("H")
    time_axis = found.calibration.axes.find("H")
    shown = found.values.sum(time_axis) if time_axis >= 0 else found.values
    properties: dict[str, Any] = {"name": name, "metadata": {"measurement": found}, "rgb": False}
    if letters := calibration.without("C").axes:
        sizes, units = zip(*(calibration.steps.get(x, (1, "")) for x in letters), strict=True)
        known = [(LENGTHS | TIMES).get(unit_symbol(unit), (1, "pixel"))[1] for unit in units]
        properties |= {"axis_labels": tuple(letters), "scale": sizes, "units": known}
    if (axis := calibration.axes.find("C")) >= 0:
        channels, titles = range(shown.shape[axis]), dict(enumerate(calibration.channels))
        properties |= {
            "channel_axis": axis,
            "name": [f"{name} {titles.get(i) or f'channel {i}'}" for i in channels],
            "colormap": [f"#{brightest_colour(x).hex()}" for x in calibration.colours] or None,
            "metadata": [{"measurement": _take_channel(found, i), "channel": i} for i in channels],
        }
    return shown, properties, "image"


def extract_counts(image: Any) -> bs.Measurement:
    """What an Image layer shows, in memory. An axis has a step if it has a unit and length > 1."""
    if image is None:
        raise ValueError("there are no counts: open a file or the sample first")
    if image.rgb:
        raise ValueError(f"cannot use {image.name}: {COLOUR_REFUSAL}")
    data = image.data[0] if image.multiscale else image.data
    letters = letters_of(image.axis_labels)
    check_size(f"{image.name}, which is loaded whole here,", data.shape)
    axes = zip(letters, np.abs(image.scale), map(str, image.units), data.shape, strict=True)
    steps = {x: (size, u) for x, size, u, n in axes if x in "XYZTH" and u != "pixel" and n > 1}
    kept = image.metadata.get("measurement") or bs.Measurement(data)
    return replace(kept, values=np.asarray(data), calibration=bs.Calibration(letters, steps))


def load_histograms(image: Any) -> bs.Measurement | None:
    """The histograms whose sums a layer shows, if any. A PTU file's are decoded only now."""
    kept = image.metadata.get("measurement")
    if kept and kept.sources and kept.sources[0].suffix.lower() == ".ptu":
        kept = _take_channel(bs.read(kept.sources[0], "histograms"), image.metadata.get("channel"))
    return kept if kept and "H" in kept.calibration.axes else None


def make_results(
    image: Any, name: str, values: Any, error: Any, dropped: int | None = None, **style: Any
) -> list[Layer]:
    """Layers for a result and its error (hidden), placed like `image` less any `dropped` axis."""
    matrices = ("rotate", "shear", "affine") if dropped is None else ()
    shared = {"metadata": {"reconstructed": True}, "rgb": False} | {
        key: [x for axis, x in enumerate(getattr(image, key)) if axis != dropped]
        for key in ("axis_labels", "scale", "translate", "units")
    }
    shared |= {key: getattr(image, key) for key in ("colormap", "blending", *matrices)}
    return [
        (data, shared | own, "image")
        for data, own in (
            (error, {"name": f"{image.name} {name} error", "visible": False}),
            (values, {"name": f"{image.name} {name}", **style}),
        )
        if data is not None
    ]


def _take_channel(found: bs.Measurement, channel: int) -> bs.Measurement:
    """One channel, if there are any. The trials and the background have no axis of bins."""
    letters = found.calibration.axes
    pixels = [length for x, length in zip(letters, found.values.shape, strict=True) if x != "H"]
    index = tuple(channel if x == "C" else slice(None) for x in letters.replace("H", ""))
    return bs.Measurement(
        found.values[tuple(channel if x == "C" else slice(None) for x in letters)],
        None if found.trials is None else np.broadcast_to(found.trials, pixels)[index],
        found.calibration.without("C"),
        found.sources,
        None if found.background is None else np.broadcast_to(found.background, pixels)[index],
    )
