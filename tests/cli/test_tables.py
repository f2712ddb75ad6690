"""The axes of a file count in every command, and reach the table."""

import csv

import numpy as np
import pytest

import pybernstop as bs

RNG = np.random.default_rng(0)
LABELS = np.indices((18, 18))[1] // 6


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_has_the_time_in_seconds_and_the_names_of_the_channels(run):
    like = bs.Calibration("TCYX", {"T": (250, "ms")}, channels=("GFP, 488 nm", "=red"))
    bs.write("movie.ome.tif", RNG.poisson([[[2]], [[20]]], (3, 2, 18, 18)), like=like)
    np.save("labels.npy", LABELS)
    run("measure movie.ome.tif labels.npy -o table.csv")
    rows = rows_of("table.csv")
    assert [float(row["time"]) for row in rows] == [0] * 4 + [0.25] * 4 + [0.5] * 4
    assert {(row["channel"], float(row["mean"]) > 10) for row in rows} == {
        ("GFP, 488 nm", False),
        ("'=red", True),
    }


@pytest.mark.parametrize("axes", ["TYX", "ZYX"])  # programs call a stack of labels either
def test_tracked_labels_give_a_row_for_each_frame(run, axes):
    labels = np.stack([np.roll(LABELS, 2 * frame, 1) for frame in range(4)])
    bs.write("movie.tif", 10 * labels, like=bs.Calibration("TYX", {"T": (1, "s")}))
    bs.write("labels.tif", labels, like=bs.Calibration(axes))
    run("measure movie.tif labels.tif --gain 1 -o table.csv")
    assert [float(row["mean"]) for row in rows_of("table.csv")] == pytest.approx([10, 20] * 4)


def test_a_file_names_its_axis_of_arrival_times(run):
    decay = 20 * np.exp(-np.arange(64) / 10)[:, None, None]
    bs.write("h.npz", RNG.poisson(decay, (64, 10, 12)), like=bs.Calibration("HYX"))
    run("lifetime h.npz --period 12.8 -o tau.npy")
    np.testing.assert_allclose(np.load("tau.npy"), np.full((10, 12), 2), rtol=0.1)
