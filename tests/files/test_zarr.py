"""OME-Zarr. What is written is read back with TensorStore, which shares no code with Zarr."""

import json
import shutil
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import tensorstore
import xarray
import zarr

import pybernstop as bs
from pybernstop.methods.selection import excerpt
from pybernstop.tiling import blocks

COUNTS = np.random.default_rng(0).poisson(40, (3, 2, 6, 7)).astype(np.uint16)
AXES = [
    {"name": "t", "type": "time", "unit": "millisecond"},
    {"name": "stain", "type": "channel"},
    {"name": "y", "type": "space", "unit": "micrometer"},
    {"name": "x", "type": "space", "unit": "nanometer"},
]
STEPS = {"T": (20, "ms"), "Y": (0.5, "µm"), "X": (250, "nm")}
CHANNELS = [{"label": "DAPI", "color": "0000FF"}, {"label": "GFP", "color": "00FF00"}]


def scaled(*scale):
    return {"coordinateTransformations": [{"type": "scale", "scale": scale}]}


def save_image(path, version="0.5", within=None):
    """Two levels of resolution. The time step is among the transformations of the whole image."""
    group = zarr.open_group(path, path=within, zarr_format=2 if version == "0.4" else 3)
    for name, step in ("s0", 1), ("s1", 2):
        group.create_array(name, data=COUNTS[..., ::step, ::step], chunks=(1, 1, 4, 4))
    levels = [{"path": f"s{n}", **scaled(1, 1, 0.5 * 2**n, 250 * 2**n)} for n in range(2)]
    image = {"axes": AXES, "datasets": levels, **scaled(20, 1, 1, 1)}
    metadata = {"multiscales": [image], "omero": {"channels": CHANNELS}}
    group.attrs.update(metadata if version == "0.4" else {"ome": {"version": version, **metadata}})
    return path


def read_independently(path):
    store = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path / "0")}}
    values = tensorstore.open(store).result().read().result()
    return values, json.loads((path / ".zattrs").read_text())


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_an_image_is_read_lazily_and_written_with_its_axes_steps_and_channels(tmp_path, version):
    found = bs.read(save_image(tmp_path / "in.zarr", version))
    assert isinstance(found.values, da.Array)
    calibration = found.calibration
    assert (calibration.axes, calibration.channels) == ("TCYX", ("DAPI", "GFP"))
    assert calibration.steps == STEPS
    bs.write(tmp_path / "out.zarr", found.values / 2, like=found)
    values, metadata = read_independently(tmp_path / "out.zarr")
    np.testing.assert_array_equal(values, COUNTS / 2)
    (image,) = metadata["multiscales"]
    assert image["axes"] == [AXES[0], {"name": "c", "type": "channel"}, *AXES[2:]]
    assert image["datasets"][0]["coordinateTransformations"][0]["scale"] == [20, 1, 0.5, 250]
    for written, given in zip(metadata["omero"]["channels"], CHANNELS, strict=True):
        assert given.items() <= written.items()
        assert 5 < written["window"]["start"] < 20 < written["window"]["end"] < 40


@pytest.mark.parametrize(
    ("axes", "stored"), [("ZCYX", "czyx"), ("YXCT", "tcyx"), ("TCZX", "tcyx"), ("", "tzyx")]
)
@pytest.mark.parametrize("chunks", [None, ((1, 2), (2,), (2, 3, 1), (3, 4))])
def test_axes_are_stored_in_the_order_of_ome_and_come_back_in_their_own(
    tmp_path, axes, stored, chunks
):
    like = bs.Calibration(axes, {a: (n + 2, "µm") for n, a in enumerate(axes) if a in "ZYX"})
    bs.write(tmp_path / "a.zarr", da.from_array(COUNTS, chunks) if chunks else COUNTS, like=like)
    (image,) = read_independently(tmp_path / "a.zarr")[1]["multiscales"]
    assert "".join(axis["name"] for axis in image["axes"]) == stored
    found = bs.read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(found.values.compute(), COUNTS, strict=True)
    assert found.calibration == (like if axes else bs.Calibration("TZYX"))


def test_a_lazy_xarray_brings_its_axes_and_masked_pixels_become_nan(tmp_path):
    masked = da.ma.masked_less(da.from_array(COUNTS[0] / 1), 40)
    bs.write(tmp_path / "a.zarr", xarray.DataArray(masked, dims=("channel", "y", "x")))
    found = bs.read(tmp_path / "a.zarr")
    assert found.calibration.axes == "CYX"
    np.testing.assert_array_equal(found.values, np.where(COUNTS[0] < 40, np.nan, COUNTS[0]))


def test_series_wells_and_labels_are_picked_by_their_paths(tmp_path):
    path = save_image(tmp_path / "plate.zarr", within="A/1/0")
    assert bs.read(path).values.shape == COUNTS.shape
    save_image(path, within="A/2/0")
    with pytest.raises(ValueError, match=r"one of A/1/0 \(3, 2, 6, 7\), A/2/0 \(3, 2, 6, 7\), as"):
        bs.read(path)
    path = save_image(save_image(tmp_path / "a.zarr"), within="labels/cells")
    assert bs.read(path).calibration == bs.read(path, "labels/cells").calibration


def test_a_plain_array_may_have_any_size(tmp_path):
    shape, names = (3, 2**16, 2**16), ("c", "y", "x")
    zarr.create_array(tmp_path / "a.zarr", shape=shape, dtype="u1", dimension_names=names)
    found = bs.read(tmp_path / "a.zarr")
    assert (found.values.shape, found.calibration.axes) == (shape, "CYX")


def test_tiles_that_are_read_from_the_folder_are_those_that_dask_would_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(excerpt, "_PIXELS", 1)  # so that a small image is a mosaic
    monkeypatch.setitem(excerpt._SIDES, 2, (32, 32))
    monkeypatch.setitem(blocks._LONGEST_TILE, 2, 128)
    counts = np.random.default_rng(0).poisson(3, (200, 2, 300))
    zarr.create_array(tmp_path / "a.zarr", data=counts, chunks=(70, 2, 300))
    stored, options = (
        bs.read(tmp_path / "a.zarr").values,
        {"axes": (2, 0), "noise": bs.Noise(1), "rng": 0},
    )
    direct, cut = (bs.reconstruct(values, **options).image for values in (stored, stored + 0))
    assert min(direct.numblocks) > 1
    assert len(direct.dask) < len(cut.dask) / 2
    np.testing.assert_array_equal(direct, cut)


def test_a_damaged_chunk_or_a_lost_folder_is_not_read_as_zeros(tmp_path):
    found = bs.read(path := save_image(tmp_path / "a.zarr"))
    (path / "s0/c/0/0/0/0").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="a chunk could not be decoded"):
        found.values.compute()
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match="is gone"):
        found.values.compute()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("in.zarr", "replace the input"),
        ("in.zarr/a.tif", "lies within"),
        ("in.zarr/s0/a.zarr", "lies within"),
        ("..", "lies within"),
        ("notes.zarr", "not a Zarr folder"),
        ("file.zarr", "not a Zarr folder"),
    ],
)
def test_only_an_earlier_zarr_is_replaced(tmp_path, target, cause):
    bs.write(outer := tmp_path / "outer.zarr", COUNTS)
    found = bs.read(save_image(outer / "in.zarr"))
    (tmp_path / "notes.zarr").mkdir()
    (tmp_path / "notes.zarr/thesis.txt").touch()
    (tmp_path / "file.zarr").touch()
    before = sorted(tmp_path.rglob("*"))
    path = outer if target == ".." else (outer if target.startswith("in") else tmp_path) / target
    with pytest.raises(ValueError, match=cause):
        bs.write(path, COUNTS, like=found)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("moment", ["computing", "renaming"])
def test_an_interrupted_write_leaves_the_earlier_image(tmp_path, monkeypatch, moment):
    bs.write(path := tmp_path / "a.zarr", COUNTS)

    def interrupt(block, block_id=None):
        if moment == "computing" and block_id[0] == 2:
            raise KeyboardInterrupt
        return block

    def rename(source, target, rename=Path.rename):
        if source.suffix == ".part":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    ones = da.ones((3, 4, 4), chunks=(1, 4, 4))
    with pytest.raises(KeyboardInterrupt), dask.config.set(scheduler="synchronous"):
        bs.write(path, ones.map_blocks(interrupt, meta=ones))
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(bs.read(path).values, COUNTS)
