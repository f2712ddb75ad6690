"""ImageJ's regions of interest (ROIs), as images of labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pybernstop._checks import Floats, Integers
from pybernstop._extras import import_extra
from pybernstop._warnings import warn
from pybernstop.files.hyperstack import assign_axes, rearrange
from pybernstop.files.logs import raise_logged_errors
from pybernstop.files.measurement import Calibration

ROI_SUFFIXES = (".roi", ".zip")


class Rois(NamedTuple):
    """ImageJ's ROIs as labels. The first in the ROI Manager has label 1, and so on.

    Attributes
    ----------
    layers
        Images of labels. There are several only if ROIs overlap, and each ROI is whole in one.
    names
        The name of each ROI: entry i is for label i + 1, as in `Regions`.
    axes
        The axes of the image that the layers extend along.

    Examples
    --------
    >>> rois = Rois([np.array([[0, 1], [2, 2]], np.int32)], ["nucleus", "membrane"], [0, 1])
    >>> rois.names[rois.labels[1, 0] - 1]
    'membrane'
    """

    layers: list[NDArray[np.int32]]
    names: list[str]
    axes: list[int]

    @property
    def labels(self) -> NDArray[np.int32]:
        """The one image of labels, for `measure`. It is refused if ROIs overlap."""
        if len(self.layers) > 1:
            name = self.names[self.layers[1].max() - 1]
            raise ValueError(f"the ROI {name!r} overlaps another: measure each of `layers` in turn")
        return self.layers[0]


def load_rois(path: Path, shape: tuple[int, ...], calibration: Calibration) -> Rois:
    """The ROIs in a file, drawn on an image of this `shape`."""
    rois, stored = _parse_rois(path), assign_axes(shape, calibration)[0].axes
    sizes = dict(zip(stored, shape, strict=True))
    positions = [_find_position(roi, sizes) for roi in rois]
    # ImageJ records where each ROI was drawn, even if it is meant for the whole stack. So ROIs
    # are confined to their own frame or slice only along the axes on which their positions differ.
    varying = [a for a in "TZ" if sizes.get(a, 1) > 1 and len({p[a] for p in positions} - {0}) > 1]
    axes = "".join(varying) + "YX"
    layers: list[NDArray[np.int32]] = []
    empty = []
    for label, (roi, position) in enumerate(zip(rois, positions, strict=True), 1):
        rows, columns = _find_pixels(roi, sizes["Y"], sizes["X"])
        if not rows.size or any(position[axis] > sizes[axis] for axis in varying):
            empty.append(roi.name)
            continue
        planes = (position[axis] - 1 if position[axis] else slice(None) for axis in varying)
        pixels = (*planes, rows, columns)
        if (layer := next((layer for layer in layers if not layer[pixels].any()), None)) is None:
            layers.append(layer := np.zeros([sizes[axis] for axis in axes], np.int32))
        layer[pixels] = label
    if not layers:
        raise ValueError(f"none of its ROIs is an area or a point within an image of shape {shape}")
    if empty:
        warn(f"ROIs that are lines, text or outside the image are left out: {', '.join(empty)}")
    if varying:
        warn(
            "the ROIs were drawn on different frames or slices, so each is measured only on its "
            "own; to measure them on all, remove their positions in the ROI Manager"
        )
    order = "".join(axis for axis in stored if axis in axes)
    layers = [rearrange(layer, axes, order) for layer in layers]
    return Rois(layers, [roi.name for roi in rois], [stored.index(axis) for axis in order])


def _parse_rois(path: Path) -> list[Any]:
    """Each ROI, named after its file if it has no name. Other files in an archive are skipped."""
    from zipfile import ZipFile

    roifile = import_extra("roifile", "roi")
    if path.suffix.lower() == ".zip":
        with ZipFile(path) as archive:
            # macOS adds a hidden file for each one that it compresses.
            members = [m for m in archive.infolist() if Path(m.filename).match("[!.]*.roi")]
            files = [(Path(member.filename), archive.read(member)) for member in members]
    else:
        files = [(path, path.read_bytes())]
    with raise_logged_errors("roifile"):
        rois = [roifile.ImagejRoi.frombytes(content) for _, content in files]
    for roi, (file, _) in zip(rois, files, strict=True):
        roi.name = roi.name or file.stem
    return rois


def _find_position(roi: Any, sizes: dict[str, int]) -> dict[str, int]:
    """The ROI's frame and slice, counted from 1. They are 0 where it has none."""
    if roi.t_position or roi.z_position or not roi.position:
        return {"T": roi.t_position, "Z": roi.z_position}
    plane = (roi.position - 1) // sizes.get("C", 1)  # counted through channels, slices and frames
    frame, depth = divmod(plane, sizes.get("Z", 1)) if "T" in sizes else (0, plane)
    return {"T": frame + 1, "Z": depth + 1}


def _find_pixels(roi: Any, height: int, width: int) -> tuple[Integers, Integers]:
    """The rows and columns of the image's pixels whose centres are in the ROI, as in ImageJ."""
    kind = "ANNOTATION" if roi.subtype.name in ("TEXT", "IMAGE") else roi.roitype.name
    if kind == "POINT":
        x, y = np.floor(roi.coordinates() + 0.5).astype(np.int64).T
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return y[inside], x[inside]
    # The stored bounds of an outline can be a pixel too tight.
    rows = np.arange(max(roi.top - 1, 0), min(roi.bottom + 2, height))
    columns = np.arange(max(roi.left - 1, 0), min(roi.right + 2, width))
    if roi.composite or kind in ("POLYGON", "FREEHAND", "TRACED"):
        outlines = roi.coordinates(multi=True)
        if "SPLINE_FIT" in (option.name for option in roi.options):
            outlines = [_fit_spline(outlines[0])]
        inside = _fill_outlines(outlines, rows + 0.5, columns + 0.5)
    elif kind in ("RECT", "OVAL"):
        # Both are rectangles with rounded corners, whose radii are from 0 to half of each side.
        diameter, distances = np.inf if kind == "OVAL" else roi.rounded_rect_arc_size, []
        for along, start, end in (rows, roi.top, roi.bottom), (columns, roi.left, roi.right):
            radius = max(min(diameter, end - start), 1) / 2
            beyond = np.abs(along + 0.5 - (start + end) / 2) - ((end - start) / 2 - radius)
            distances.append(np.maximum(beyond, 0) / radius)
        inside = np.hypot(distances[0][:, None], distances[1]) <= 1
    else:
        return rows[:0], columns[:0]
    row, column = np.nonzero(inside)
    return rows[row], columns[column]


def _fill_outlines(outlines: list[Any], y: Floats, x: Floats) -> NDArray[np.bool_]:
    """Which points of a grid have an odd number of edges to their left, so that holes stay out."""
    edges = np.concatenate([np.hstack([points, np.roll(points, 1, 0)]) for points in outlines])
    x0, y0, x1, y1 = edges.astype(float).T
    row, edge = np.nonzero((y0 < y[:, None]) != (y1 < y[:, None]))
    crossing = x0[edge] + (y[row] - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((len(y), len(x) + 1), bool)
    np.logical_xor.at(crossings, (row, np.searchsorted(x, crossing, "right")), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def _fit_spline(points: Floats) -> Floats:
    """ImageJ's closed cubic spline, whose parameter grows by the root of each edge's length."""
    from scipy.interpolate import CubicSpline

    closed = np.vstack([points, points[:1]]).astype(float)
    knots = np.cumsum([0, *np.sqrt(np.hypot(*np.diff(closed, axis=0).T)).clip(1e-3)])
    spline = CubicSpline(knots, closed, bc_type="periodic")
    return np.asarray(spline(np.linspace(0, knots[-1], 32 * len(points))))
