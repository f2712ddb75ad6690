"""xarray in, xarray out."""

import numpy as np
import pytest
import xarray as xr

import pybernstop as bs

VALUES = np.random.default_rng(0).poisson(3, (20, 2, 24))
COUNTS = xr.DataArray(
    VALUES, {"y": 0.5 * np.arange(20), "c": ["red", "green"]}, ("y", "c", "x"), "photons", {"a": 1}
)


def test_labels_are_kept_and_y_and_x_make_the_signal():
    counts = COUNTS.copy()
    counts.encoding["dtype"] = "uint16"
    result, plain = bs.reconstruct(counts), bs.reconstruct(VALUES, axes=(0, 2))
    for name in ("image", "error"):
        xr.testing.assert_identical(getattr(result, name), COUNTS.copy(data=getattr(plain, name)))
    assert isinstance(result.image.data, np.ndarray)
    assert not result.image.encoding
    assert result.ignored.dims == COUNTS.dims


def test_it_is_lazy_if_the_counts_were():
    result = bs.reconstruct(COUNTS.chunk(y=10))
    assert result.image.chunks is not None
    xr.testing.assert_identical(result.image.compute(), bs.reconstruct(COUNTS).image)


def test_other_arguments_are_matched_by_name():
    exposure = xr.DataArray([1.0, 4.0], {"c": ["red", "green"]}, "c")
    mask = (COUNTS > 6).transpose("x", "y", "c")
    plain = bs.reconstruct(VALUES, exposure=[[1.0], [4.0]], mask=VALUES > 6, axes=(0, 2))
    result = bs.reconstruct(COUNTS, exposure=exposure, mask=mask)
    np.testing.assert_array_equal(result.image, plain.image)
    with pytest.raises(ValueError, match="exposure does not have the coordinates"):
        bs.reconstruct(COUNTS, exposure=exposure[::-1])
    with pytest.raises(ValueError, match="exposure has the dimensions"):
        bs.reconstruct(COUNTS, exposure=exposure.rename(c="channel"))


@pytest.mark.parametrize(
    ("dims", "shape", "options", "separate"),
    [
        ("TCZYX", (3, 2, 4, 6, 6), {}, (3, 2)),
        ("TCZYX", (3, 2, 1, 6, 6), {}, (2, 1)),
        (("time", "y", "x"), (3, 6, 6), {}, ()),
        ("ZYX", (4, 6, 6), {"method": "log-tv", "weight": 1}, (4,)),
        ("ZYX", (4, 6, 6), {"method": "tv", "weight": 1, "psf": np.ones((3, 3))}, (4,)),
        ("ZYX", (4, 6, 6), {"axes": "YX"}, (4,)),
        (("frame", "row", "column"), (3, 5, 6), {}, (3,)),
        (("frame", "row", "column"), (3, 5, 6), {"axes": "frame"}, (5, 6)),
        (("frame", "row", "column"), (3, 5, 6), {"axes": ("frame", -1)}, (5,)),
    ],
)
def test_which_dimensions_are_joined(dims, shape, options, separate):
    counts = xr.DataArray(np.random.default_rng(0).poisson(3, shape), dims=tuple(dims))
    assert np.shape(bs.reconstruct(counts, **options).converged) == separate


def test_names_need_a_data_array():
    with pytest.raises(ValueError, match="only an xarray's have names"):
        bs.reconstruct(VALUES, axes="YX")
    with pytest.raises(TypeError, match="Dataset"):
        bs.reconstruct(COUNTS.to_dataset())
