"""Reconstructing OME-Zarr images lazily."""

import hashlib
import json
import os
from pathlib import Path

import distributed
import numpy as np
import pytest

import pybernstop as bs

COUNTS = np.random.default_rng(0).poisson(2 + 20 * bs.shepp_logan(40), (1, 2, 1, 40, 40))
STEPS = {"T": (2, "s"), "Z": (1, "µm"), "Y": (0.5, "µm"), "X": (0.5, "µm")}
CALIBRATION = bs.Calibration("TCZYX", STEPS)
LINE = "reconstruct in.zarr --gain 1 --rng 0 --workers 1"


@pytest.fixture
def expected(run):
    """The result in memory for in.zarr, which this writes."""
    bs.write("in.zarr", COUNTS, like=CALIBRATION)
    return bs.reconstruct(COUNTS, noise=bs.Noise(1), rng=0, workers=1)


def check_output(path, values):
    found = bs.read(path)
    np.testing.assert_allclose(found.values, values, rtol=1e-4)
    assert found.calibration == CALIBRATION


@pytest.mark.parametrize(
    ("image", "error"), [("a.zarr/", "b.zarr"), ("a.ome.zarr", "b.tif"), ("a.npz", "b.zarr")]
)
def test_the_outputs_are_those_of_a_run_in_memory(run, expected, image, error):
    summary = run.json(f"{LINE} -o {image} --error {error}")
    check_output(image, expected.image)
    check_output(error, expected.error)
    assert (summary["shape"], summary["axes"], summary["ignored"]) == ([*COUNTS.shape], [3, 4], 0)
    assert not list(Path().glob("*.part"))


def test_the_record_repeats_the_run_and_has_the_checksum_of_the_folder(run, expected):
    bs.write("mask.zarr", np.eye(40, dtype=bool))
    assert "80 pixels ignored" in run(f"{LINE} --mask mask.zarr -o a.zarr").stdout
    record, first = json.loads(Path("a.zarr.settings.json").read_text()), bs.read("a.zarr")
    files = {p.as_posix()[8:]: p.read_bytes() for p in Path("in.zarr").rglob("*") if p.is_file()}
    listing = "".join(f"{hashlib.sha256(files[x]).hexdigest()}  {x}\n" for x in sorted(files))
    assert (
        record["sha256"][str(Path("in.zarr").resolve())]
        == hashlib.sha256(listing.encode()).hexdigest()
    )
    values = first.values.compute()
    run(record["arguments"])
    np.testing.assert_array_equal(bs.read("a.zarr").values, values)


def test_a_mosaic_is_written_tile_by_tile(run):
    counts = np.random.default_rng(0).poisson(3 + 2 * np.sin(np.arange(2200) / 50), (300, 2200))
    bs.write("in.zarr", counts)
    run(f"{LINE} -o a.zarr --error b.zarr")
    whole = bs.reconstruct(counts, noise=bs.Noise(1), rng=0, workers=1)
    assert len(list(Path("a.zarr/0/0").iterdir())) > 1
    for path, values in ("a.zarr", whole.image), ("b.zarr", whole.error):
        assert np.abs(bs.read(path).values.compute() - values).mean() < 0.01


def test_a_failed_run_keeps_the_earlier_outputs_and_their_record(run, expected):
    run(f"{LINE} -o a.zarr --error b.zarr")
    record, before = Path("a.zarr.settings.json").read_bytes(), sorted(os.listdir())
    Path("in.zarr/0/0/1/0/0/0").write_bytes(b"damaged")
    assert "cannot read" in run(f"{LINE} -o a.zarr --error b.zarr", status=1).stderr
    assert (Path("a.zarr.settings.json").read_bytes(), sorted(os.listdir())) == (record, before)
    check_output("a.zarr", expected.image)
    check_output("b.zarr", expected.error)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("-o in.zarr/", "replace the input"),
        ("-o in.zarr/a.tif", "lies within"),
        ("-o a.zarr --error a.zarr/b.zarr", "lies within"),
    ],
)
def test_outputs_stay_out_of_other_folders(run, outputs, cause):
    bs.write("in.zarr", COUNTS)
    assert cause in run(f"{LINE} {outputs}", status=1).stderr


def test_a_batch_keeps_the_format_and_other_commands_read_it_too(run, expected):
    run(f"{LINE} -o results/ --plot a.png")
    assert Path("results/in_a.png").exists()
    check_output("results/in.zarr", expected.image)
    bs.write("labels.zarr", np.ones((40, 40), np.uint8))
    table = run.json("measure in.zarr labels.zarr --gain 1")
    assert table["mean"] == pytest.approx(COUNTS.mean(axis=(3, 4)).ravel())


@pytest.mark.parametrize("source", ["in.zarr", "in.tif"])
def test_a_cluster_gives_the_same_result(run, expected, source):
    bs.write("in.tif", COUNTS, like=CALIBRATION)
    where = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **where) as cluster:
        line = LINE.replace("in.zarr", source)
        run(f"{line} -o a.zarr --error b.zarr --scheduler {cluster.scheduler_address}")
        assert cluster.workers[0].state.executed_count > 0
    check_output("a.zarr", expected.image)
    check_output("b.zarr", expected.error)
