import json
import os
import sys
import zipfile

import numpy as np
import pytest
import xarray
from links import symlink_or_skip

import pybernstop as bs
from pybernstop._atomic import atomic_write

COUNTS = np.array([[1, 2, 3], [4, 5, 6]])
CALIBRATION = bs.Calibration("YX", {"X": (0.25, "µm"), "Y": (0.5, "µm")})


def test_an_npz_holds_counts_trials_and_calibration(tmp_path):
    bs.write(tmp_path / "a.npz", COUNTS, COUNTS * 9, like=CALIBRATION)
    with np.load(tmp_path / "a.npz") as file:
        np.testing.assert_array_equal([file["counts"], file["trials"]], [COUNTS, COUNTS * 9])
    found = bs.read(tmp_path / "a.npz")
    np.testing.assert_array_equal([found.values, found.trials], [COUNTS, COUNTS * 9])
    assert found.calibration == CALIBRATION


@pytest.mark.parametrize("name", ["a.npy", "a.NPZ"])
def test_numpy_files_keep_every_digit(tmp_path, name):
    bs.write(tmp_path / name, COUNTS / 7)
    np.testing.assert_array_equal(bs.read(tmp_path / name).values, COUNTS / 7, strict=True)


def test_masked_pixels_do_not_become_data(tmp_path):
    masked = np.ma.masked_equal(COUNTS, 2)
    bs.write(tmp_path / "a.tif", masked)
    np.testing.assert_array_equal(bs.read(tmp_path / "a.tif").values, [[1, np.nan, 3], [4, 5, 6]])
    bs.write(tmp_path / "a.npz", masked, 9)
    assert bs.read(tmp_path / "a.npz").trials.tolist() == [[9, 0, 9], [9, 9, 9]]


def test_an_xarray_brings_the_names_of_its_axes(tmp_path):
    bs.write(tmp_path / "a.tif", xarray.DataArray(np.ones((5, 2, 6)), dims=("y", "channel", "x")))
    found = bs.read(tmp_path / "a.tif")
    assert (found.calibration.axes, found.values.shape) == ("YCX", (5, 2, 6))


@pytest.mark.parametrize("name", ["a.npz", "a.tif", "a.fits"])
def test_a_map_made_from_histograms_has_no_axis_of_arrival_times(tmp_path, name):
    like = bs.Calibration("YXH", {**CALIBRATION.steps, "H": (0.1, "ns")})
    bs.write(tmp_path / name, COUNTS, like=like)
    found = bs.read(tmp_path / name)
    assert (found.calibration.steps, found.period) == (CALIBRATION.steps, None)


def test_trials_are_never_dropped(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.npz"):
        bs.write(tmp_path / "a.tif", COUNTS, 9)


@pytest.mark.parametrize("spelling", ["in.npy", "sub/../in.npy", "soft.npy", "hard.npy"])
def test_an_input_is_never_replaced(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", COUNTS)
    os.mkdir("sub")
    if spelling == "soft.npy":
        symlink_or_skip("in.npy", "soft.npy")
    os.link("in.npy", "hard.npy")
    with pytest.raises(ValueError, match="replace the input"):
        bs.write(spelling, COUNTS * 0, like=bs.read(tmp_path / "in.npy"))
    np.testing.assert_array_equal(np.load(spelling), COUNTS)


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def interrupt(stream, *args, **options):
        stream.write(b"half")
        raise KeyboardInterrupt

    bs.write(tmp_path / "a.npy", COUNTS)
    monkeypatch.setattr(np, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bs.write(tmp_path / "a.npy", COUNTS * 0)
    assert os.listdir(tmp_path) == ["a.npy"]
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), COUNTS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_replaced_file_stays_private(tmp_path):
    (path := tmp_path / "a.npy").touch(0o600)
    bs.write(path, COUNTS)
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_calibration_of_an_npz_has_a_version(tmp_path):
    def read(**fields):
        np.savez(tmp_path / "a.npz", image=COUNTS)
        with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
            fields |= {"axes": "YX", "steps": {"X": [0.25, "µm"], "Y": [0.5, "µm"]}}
            archive.writestr("calibration.json", json.dumps(fields))
        return bs.read(tmp_path / "a.npz").calibration

    assert read() == CALIBRATION  # as 0.1.0 wrote it
    with pytest.raises(ValueError, match="newer pybernstop"):
        read(version=3)


def test_a_failed_write_over_a_read_only_file_leaves_no_scratch_file(tmp_path):
    (path := tmp_path / "a.npy").touch(0o444)
    with pytest.raises(KeyboardInterrupt), atomic_write(path):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["a.npy"]


@pytest.mark.parametrize("suffix", [".npz", ".fits"])
@pytest.mark.parametrize(("axes", "shape"), [("YXH", (2, 3, 250)), ("HYX", (250, 2, 3))])
@pytest.mark.parametrize("step", [(0.05, "ns"), (50, "ps"), (5e-11, "seconds")])
def test_the_period_is_in_ns_for_any_unit_and_order_of_axes(tmp_path, suffix, axes, shape, step):
    bs.write(tmp_path / f"a{suffix}", np.ones(shape), like=bs.Calibration(axes, {"H": step}))
    assert bs.read(tmp_path / f"a{suffix}").period == pytest.approx(12.5)


def test_a_step_belongs_to_one_axis():
    with pytest.raises(ValueError, match="each axis of steps"):
        bs.Calibration("YX", {"XY": (0.25, "µm")})
