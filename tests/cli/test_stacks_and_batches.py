"""Which axes make a signal, and several inputs in one run."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import pybernstop as bs

QUICK = "--method tv --weight 1"
COUNTS = np.random.default_rng(0).poisson(4, (3, 2, 5, 6)).astype(np.uint16)


@pytest.mark.parametrize(
    ("axes", "spaced", "flags", "expected"),
    [
        ("ZCYX", "Z", "", (0, 2, 3)),
        ("ZCYX", "", "", (2, 3)),
        ("TZYX", "TZ", "", (1, 2, 3)),
        ("TZYX", "T", "", (0, 2, 3)),
        ("YXZC", "Z", "", (2, 0, 1)),
        ("TCZX", "Z", "", (2, 3)),
        ("QQYX", "", "", None),
        ("ZCYX", "Z", "--method tv", (2, 3)),
        ("ZCYX", "Z", "--psf plane.npy", (2, 3)),
        ("ZCYX", "Z", "--psf volume.npy --method tv", (0, 2, 3)),
        ("ZCYX", "Z", "--axes yx", (2, 3)),
        ("ZCYX", "", "--axes ZYX", (0, 2, 3)),
        ("ZCYX", "Z", "--axes 1,3", (1, 3)),
    ],
)
def test_the_axes_of_a_signal(run, axes, spaced, flags, expected):
    bs.write("a.npz", COUNTS, like=bs.Calibration(axes, dict.fromkeys(spaced, (1, "µm"))))
    np.save("plane.npy", np.ones((3, 3)))
    np.save("volume.npy", np.ones((3, 3, 3)))
    summary = run.json(f"reconstruct a.npz {flags} -o x.npy")
    assert summary["axes"] == (expected and list(expected))
    separate = np.delete(COUNTS.shape, expected or (2, 3))
    assert np.shape(summary["converged"]) == tuple(separate)


def test_a_name_that_the_file_lacks_is_refused_with_those_that_it_has(run):
    bs.write("a.tif", COUNTS, like=bs.Calibration("ZCYX"))
    assert "has the axes ZCYX" in run("reconstruct a.tif --axes TYX -o x.tif", 1).stderr


def test_a_bad_file_is_reported_and_the_others_are_done(run):
    np.savez("two.npz", dark=COUNTS[0], lit=COUNTS[1])
    np.save("infinite.npy", [[1, np.inf]])
    Path("foreign.tif").write_text("no image")
    inputs = "foreign.tif counts.npy gone.tif infinite.npy two.npz:lit"
    result = run(f"reconstruct {inputs} {QUICK} -o new/folder", 1)
    lines = result.stderr.splitlines()
    for line, name in zip(lines, ["foreign.tif", "gone.tif", "infinite.npy"], strict=True):
        assert (line[:7], line.count(f"{name}: ")) == ("error: ", 1)
    assert result.stdout.endswith("Done: 2 of 5\n")
    for name, counts in ("counts", np.load("counts.npy")), ("two_lit", COUNTS[1]):
        expected = bs.reconstruct(counts, method="tv", weight=1).image.astype(np.float32)
        assert_array_equal(tifffile.imread(f"new/folder/{name}.tif"), expected)
    assert len(os.listdir("new/folder")) == 4


def test_each_output_has_a_record_that_repeats_it_alone(run):
    np.save("other.npy", COUNTS[0, 0])
    first, second = run.json(f"reconstruct counts.npy other.npy {QUICK} -o out")
    assert (Path(first["input"]).name, Path(second["output"]).name) == ("counts.npy", "other.tif")
    before = Path("out/other.tif").read_bytes()
    record = json.loads(Path("out/other.tif.settings.json").read_text())
    assert list(record["sha256"]) == [str(Path("other.npy").resolve())]
    os.remove("out/other.tif")
    run(record["arguments"])
    assert Path("out/other.tif").read_bytes() == before


def test_a_pattern_that_matches_one_file_still_fills_the_folder(run):
    run(f"reconstruct counts.npy {QUICK} -o out/ --plot check.svg")
    assert {"counts.tif", "counts_check.svg"} < set(os.listdir("out"))


def test_fits_and_ome_keep_their_formats_in_a_folder(run):
    for name in "sky.fits", "cells.ome.tif":
        bs.write(name, COUNTS[0, 0])
    run(f"reconstruct sky.fits cells.ome.tif {QUICK} -o out")
    assert {"sky.fits", "cells.ome.tif"} < set(os.listdir("out"))


@pytest.mark.parametrize(("axes", "delay_axis"), [("YXH", 2), ("HYX", 0)])
def test_the_image_of_histograms_is_that_of_their_photons(run, axes, delay_axis):
    bs.write("a.npz", COUNTS[0], like=bs.Calibration(axes, {"H": (1, "ns")}))
    run(f"reconstruct a.npz {QUICK} -o x.npy")
    expected = bs.reconstruct(COUNTS[0].sum(axis=delay_axis), method="tv", weight=1).image
    assert_array_equal(np.load("x.npy"), expected)


@pytest.mark.parametrize("axes", ["YXC", "XY"])
def test_a_file_of_trials_is_matched_to_the_counts_by_the_names_of_its_axes(run, axes):
    trials = np.repeat([[100], [400]], 8, 0) * np.ones(16, int)
    counts = trials.T // 4 if axes == "XY" else np.dstack([trials // 4] * 2)
    bs.write("counts.npz", counts, like=bs.Calibration(axes))
    bs.write("trials.tif", trials, like=bs.Calibration("YX"))
    run("reconstruct counts.npz --trials trials.tif -o image.npy")
    assert abs(np.load("image.npy") - 0.25).max() < 0.02


def test_a_pilot_takes_its_trials_from_a_file_with_named_axes(run):
    for name, values in ("counts", np.load("counts.npy")), ("trials", np.full((24, 22), 50)):
        bs.write(f"{name}.tif", values, like=bs.Calibration("YX"))
    run("design --pilot counts.tif --trials trials.tif --budget 20 -o new.json")
    assert bs.Rule.load("new.json").prior == bs.fit_prior(np.load("counts.npy"), 50)
