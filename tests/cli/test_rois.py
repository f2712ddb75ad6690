"""Tables of regions, from images of labels and from ImageJ's ROIs."""

import csv
from pathlib import Path

import numpy as np
import pytest
from rois import rectangle, save_rois

import pybernstop as bs

MOVIE = np.random.default_rng(0).poisson(20, (3, 2, 8, 10))


def read_table(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_overlapping_rois_are_each_measured_whole_in_every_frame_and_channel(run):
    bs.write("a.tif", MOVIE, like=bs.Calibration("TCYX"))
    boxes = {"cell": (0, 0, 6, 8), "nucleus": (2, 2, 4, 5), "other": (5, 1, 10, 4)}
    save_rois(Path("a.zip"), *(rectangle(name, *box, position=3) for name, box in boxes.items()))
    run("measure a.tif a.zip --gain 1 -o a.csv --plot a.png")
    rows = read_table("a.csv")
    assert [row["name"] for row in rows] == [*boxes] * 6
    for row in rows:
        left, top, right, bottom = boxes[row["name"]]
        counts = MOVIE[int(row["index0"]), int(row["index1"]), top:bottom, left:right]
        assert float(row["mean"]) == pytest.approx(counts.mean())
        assert float(row["lower"]) < counts.mean() < float(row["upper"]) < counts.mean() + 5


def test_rois_on_different_frames_follow_an_object(run):
    bs.write("a.tif", MOVIE, like=bs.Calibration("TCYX"))
    save_rois(Path("a.zip"), *(rectangle("a", t, 0, t + 4, 8, t_position=t + 1) for t in range(3)))
    table = run.json("measure a.tif a.zip --gain 1")
    means = [MOVIE[t, :, :, t : t + 4].mean(axis=(1, 2)) for t in range(3)]
    assert table["mean"] == pytest.approx(np.ravel(means))
    assert table["index0"] == [0, 0, 1, 1, 2, 2]


def test_names_stay_text_in_a_spreadsheet(run):
    risky = ["=1+1", " +A1", "@x", "-a", "0012-0034", "007", "1e5", "SEPT2", "3 May", "TRUE", "5%"]
    plain = ["cell 1", "E1", 'a, "b"', "a;=1+1", "two\rlines", "488 nm", "Zelle µ", "marker 1"]
    save_rois(Path("a.zip"), *(rectangle(x, n, 0, n + 1, 9) for n, x in enumerate(risky + plain)))
    assert run.json("measure counts.npy a.zip --trials 50 -o a.csv")["name"] == risky + plain
    assert [row["name"] for row in read_table("a.csv")] == [f"'{x}" for x in risky] + plain
    assert ',"a;=1+1"' in Path("a.csv").read_text("utf-8")


def test_a_mask_of_0_and_255_gives_one_row(run):
    np.save("mask.npy", 255 * (np.load("scene.npy") > 0.1).astype(np.uint8))
    assert run.json("measure counts.npy mask.npy --trials 50 -o a.csv")["label"] == [255]
    assert len(read_table("a.csv")) == 1
