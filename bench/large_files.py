"""`pybernstop reconstruct` on OME-Zarr: its memory for 4 GB, and its result on a local cluster.

It needs the extra `test`, and 4 GB of disk. TensorStore, which shares no code with Zarr, reads the
outputs.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir

import dask.array as da
import numpy as np
import tensorstore
from distributed import LocalCluster
from report import run, target
from scenes import scene

import pybernstop as bs

BLOCK = 1024
TRUTH = 0.5 + 5 * scene("astronaut", BLOCK) / scene("astronaut", BLOCK).mean()


def _write_mosaic(rows, columns):
    """Copies of a scene, each with its own counts, as int64."""
    counts = da.map_blocks(
        lambda block_id: np.random.default_rng(block_id).poisson(TRUTH),
        chunks=((BLOCK,) * rows, (BLOCK,) * columns),
        meta=np.empty((0, 0), np.int64),
    )
    bs.write("counts.zarr", counts, like=bs.Calibration("YX", dict.fromkeys("YX", (0.2, "µm"))))
    return counts


def _reconstruct(*options):
    """Run the command, and give its resource usage."""
    command = [sys.executable, "-m", "pybernstop", "reconstruct", "counts.zarr", "--rng", "0"]
    process = subprocess.Popen([*command, *options])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the command failed")
    return usage


def _open(folder):
    path = os.path.abspath(f"{folder}/0")
    return tensorstore.open(
        {"driver": "zarr", "kvstore": {"driver": "file", "path": path}}
    ).result()


def _measure(side, *options):
    """The peak memory and the error on a mosaic of `side` by `side` blocks, with two threads."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        counts = _write_mosaic(side, side)
        usage = _reconstruct("-o", "image.zarr", "--workers", "2", *options)
        seconds = usage.ru_utime + usage.ru_stime
        print(f"  {counts.shape}, {counts.nbytes / 1e9:.2f} GB, in {seconds:.0f} s of CPU time")
        target("peak memory in GB", usage.ru_maxrss * 1024 / 1e9, at_most=1.5)
        image, errors = _open("image.zarr"), []
        for block in np.ndindex(counts.numblocks):
            tile = image[tuple(slice(i * BLOCK, (i + 1) * BLOCK) for i in block)].read().result()
            errors.append(np.mean((tile - TRUTH) ** 2) / TRUTH.mean())
        target(
            "squared error of the worst tile, over that of the counts", np.max(errors), at_most=0.5
        )


def quick_method():
    """4 GB by ten iterations of total variation, which are much quicker than the default."""
    _measure(22, "--method", "tv", "--weight", "0.5", "--max-iter", "10")


def default_small():
    """4096×4096 by the default method, with its errors."""
    _measure(4, "--error", "error.zarr")


def default_large():
    """4 GB by the default method, with its errors. It takes some ten minutes of CPU time."""
    _measure(22, "--error", "error.zarr")


def cluster():
    """A mosaic of 2048×2048 on a cluster of two processes, against the run without it."""
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _write_mosaic(2, 2)
        _reconstruct("-o", "here.zarr")
        with LocalCluster(n_workers=2, threads_per_worker=1, **where) as workers:
            _reconstruct("-o", "cluster.zarr", "--scheduler", workers.scheduler_address)
        here, there = (_open(name).read().result() for name in ("here.zarr", "cluster.zarr"))
        target("largest difference", np.abs(here - there).max(), at_most=0)


if __name__ == "__main__":
    run(__doc__, quick_method, default_small, default_large, cluster)
