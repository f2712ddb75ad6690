"""The default on volumes and time series, beside frame by frame."""

import time
from functools import partial

import numpy as np
from denoising_peers import invert_anscombe
from report import decibels, run, target
from scenes import error_against, measured, picture
from scipy import ndimage

import pybernstop as bs

SHAPE, AXES = (24, 64, 64), (0, 1, 2)
LEVELS = (0.2, 2, 20)
KINDS = ("blobs", "shells", "fibres", "still", "drifting", "moving spots", "unrelated")


def volume(kind, seed=0):
    """A scene of mean 1."""
    rng, places = np.random.default_rng(seed), np.indices(SHAPE)

    def field(width):
        values = ndimage.gaussian_filter(rng.standard_normal(SHAPE), width)
        return values / values.std()

    if kind == "blobs":
        scene = np.exp(field(3))
    elif kind == "shells":
        scene = np.full(SHAPE, 0.1)
        for _ in range(9):
            centre, radii = rng.random(3) * SHAPE, rng.uniform(5, 16, 3)
            distance = np.linalg.norm((places.T - centre) / radii, axis=-1).T
            scene += rng.random() * (distance < 1) + (abs(distance - 0.9) < 0.1)
    elif kind == "fibres":
        scene = 0.05 + np.exp(-8 * (field(4) ** 2 + field(4) ** 2))
    elif kind == "moving spots":
        scene = np.full(SHAPE, 0.05)
        for start, speed in zip(
            rng.uniform(0, 64, (25, 2)), rng.normal(0, 0.7, (25, 2)), strict=True
        ):
            away = places[1:].T - start - places[0].T[..., None] * speed
            scene += np.exp(-np.sum(away**2, axis=-1).T / 5)
    else:
        step = {"still": 0, "drifting": 1, "unrelated": 37}[kind]
        wide = np.tile(picture("astronaut", 128) + 0.02, (8, 8))
        scene = np.array([wide[20 + step * t // 2 :, 30 + step * t :][:64, :64] for t in range(24)])
    return scene / scene.mean()


def _errors(counts, error):
    """Those of the frames together and apart, and the one that the first result predicts."""
    joined, apart = (bs.reconstruct(counts, axes=a, workers=1) for a in (AXES, (1, 2)))
    return error(joined.image), error(apart.image), np.mean(joined.error**2)


def _simulate(truth):
    return _errors(np.random.default_rng(1).poisson(truth), error_against(truth))


def simulated():
    """The dB over frame by frame, and the squared error over the predicted one."""
    for kind in KINDS:
        rows = [_simulate(level * volume(kind)) for level in LEVELS]
        print(f"  {kind:14}", *(f"{decibels(b, a):8.2f}{a / c:6.2f}" for a, b, c in rows))


def long():
    """128 still frames of 48×48, at 0.2 and 2 counts: the dB over frame by frame."""
    frame = picture("coins", 96)[:48, :48] + 0.02
    for level in LEVELS[:2]:
        ours, apart, _ = _simulate(np.broadcast_to(level * frame / frame.mean(), (128, 48, 48)))
        print(f"  {level:4}{decibels(apart, ours):8.2f}")


def shaken_cells(reach, count=12, side=128):
    """A tenth of the photons of frames moved by up to `reach`, and the error against the rest."""
    frames, rng = bs.read(measured("cells/cells.tif")).values.astype(int), np.random.default_rng(0)
    corners = 64 + rng.integers(-reach, reach + 1, (count, 2))
    views = np.array([frames[t, y:, x:][:side, :side] for t, (y, x) in enumerate(corners)])
    counts = rng.binomial(views, 0.1)
    rest = (views - counts) / 9
    return counts, error_against(rest, rest.mean() / 9)


def cells():
    """Twelve frames of cells, as measured and shaken by up to 4 pixels: dB over frame by frame."""
    if measured("cells/cells.tif"):
        for reach in 0, 4:
            ours, apart, _ = _errors(*shaken_cells(reach))
            target(f"shaken by {reach}", decibels(apart, ours), at_least=4.5)


def transients():
    """Cells of 2 counts a pixel that double and decay: the height kept, over that of the counts."""
    rows, columns = np.indices((32, 32))
    heights = []
    for rng in map(np.random.default_rng, range(8)):
        centres = rng.normal([(8, 8), (8, 23), (23, 8), (23, 23)], 1)
        regions = [np.hypot(rows - y, columns - x) < rng.uniform(3, 4.5) for y, x in centres]
        truth, onsets = np.full((24, 32, 32), 0.6), rng.integers(6, 18, 4)
        for region, onset in zip(regions, onsets, strict=True):
            age = np.arange(24)[:, None] - onset
            truth[:, region] = 2 + 2 * (age >= 0) * np.exp(-np.abs(age) / 3)
        counts = rng.poisson(truth)
        movies = np.array([bs.reconstruct(counts, axes=AXES, workers=1).image, counts])
        traces = [movies[:, :, region].mean(axis=2).T for region in regions]
        rises = sum(x[t] / x[: t - 2].mean(axis=0) - 1 for x, t in zip(traces, onsets, strict=True))
        heights.append(rises[0] / rises[1])
    target("mean", np.mean(heights), at_least=0.75)
    print(f"  from {min(heights):.2f} to {max(heights):.2f}")


def _timed(job):
    start = time.process_time()
    return job(), time.process_time() - start


def peer():
    """At 2 counts, beside BM4D after Anscombe's transform: dB over frame by frame, and seconds."""
    import bm4d

    def anscombe_bm4d(counts):
        profile = bm4d.BM4DProfile()
        profile.num_threads = 1
        return invert_anscombe(bm4d.bm4d(2 * np.sqrt(counts + 3 / 8), 1.0, profile))

    for kind in "blobs", "shells", "still", "drifting":
        truth = 2 * volume(kind)
        counts, error = np.random.default_rng(1).poisson(truth), error_against(truth)
        apart = error(bs.reconstruct(counts, workers=1).image)
        ours, own_time = _timed(partial(bs.reconstruct, counts, axes=AXES, workers=1))
        theirs, peer_time = _timed(partial(anscombe_bm4d, counts))
        gains = decibels(apart, [error(ours.image), error(theirs)])
        print(
            f"  {kind:14}{gains[0]:6.2f}{own_time:6.1f} s   BM4D{gains[1]:6.2f}{peer_time:6.1f} s"
        )


def shaking_picture():
    """The truth and the counts of 32×256×256, with a mean of 1."""
    rng, scene = np.random.default_rng(0), picture("astronaut", 272) + 0.02
    truth = np.array([scene[y:, x:][:256, :256] for y, x in rng.integers(4, 13, (32, 2))])
    return truth / truth.mean(), rng.poisson(truth / truth.mean())


def speed():
    """A shaking movie of 32×256×256 on one thread: seconds, and dB over frame by frame."""
    import dask.array as da

    truth, counts = shaking_picture()
    error, run_on = error_against(truth), partial(bs.reconstruct, axes=AXES, workers=1)
    apart, seconds = _timed(lambda: bs.reconstruct(counts, workers=1).image)
    print(f"  frame by frame{seconds:8.1f} s")
    for name, job in {
        "in memory": lambda: run_on(counts).image,
        "Dask": lambda: run_on(da.from_array(counts)).image.compute(scheduler="synchronous"),
    }.items():
        image, seconds = _timed(job)
        print(f"  {name:14}{seconds:8.1f} s{decibels(error(apart), error(image)):8.2f}")


if __name__ == "__main__":
    run(__doc__, simulated, long, cells, transients, peer, speed)
