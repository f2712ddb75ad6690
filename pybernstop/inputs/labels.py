"""Labelled regions: which axes of the counts they extend along, and checking their numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from pybernstop._checks import Integers, as_counts
from pybernstop.inputs.axes import default_axes, image_axes
from pybernstop.inputs.preparation import axis_letters, find_axes, has_names, prepare, shape_of

MAX_LABEL = 2**24


def match_labels(labels: Any, counts: Any) -> tuple[Integers, list[int]]:
    """The checked labels, arranged to broadcast against `counts`, and the axes of one region.

    A region never extends over channels, nor over the frames of a movie: where the labels have an
    axis that is named C or T, each of its entries has regions of its own.
    """
    whole, letters = shape_of("counts", counts), axis_letters(counts)
    values = as_counts("labels", labels.data if has_names(labels) else labels)
    if has_names(labels) and has_names(counts):
        choices = [find_axes("labels", labels, counts)]
    else:  # try the axes of an image or a volume, the last axes, and those before the channels
        last = range(len(whole))[-values.ndim :]
        named = [image_axes(letters, joined) for joined in ("", "Z", "T")]
        choices = [sorted(axes) for axes in (*named, last, default_axes(whole))]
    fitting = [axes for axes in choices if values.shape == tuple(whole[axis] for axis in axes)]
    if not (values.ndim and fitting):
        raise ValueError(f"labels has shape {values.shape}, but counts has {whole}")
    if not 1 <= values.max() <= MAX_LABEL:
        raise ValueError(f"the largest label must be from 1 to {MAX_LABEL:,}, not {values.max()}")
    widened = values.reshape(values.shape + (1,) * (len(whole) - values.ndim))
    axes = sorted(fitting[0])
    if letters:
        axes = [axis for axis in axes if letters[axis] != "C"] or axes
        axes = [axis for axis in axes if letters[axis] != "T" or len(axes) < 3]
        axes.sort(key=lambda axis: "TZYX".find(letters[axis]))
    return np.moveaxis(widened, range(values.ndim), fitting[0]), axes


def name_frame_axes(labels: Any, counts: Any) -> str:
    """The letters of the axes of `counts` that index separate frames for these `labels`."""
    return prepare(counts, match_labels(labels, counts)[1]).stack.outer_letters
