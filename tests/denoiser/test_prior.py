import threading
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
from denoiser.prior_oracle import EXAMPLE, KINDS, measure, oracle, scene
from hypothesis import example, given
from hypothesis import strategies as st
from memory import traced
from numpy.testing import assert_allclose, assert_array_equal
from stopping.interrupts import press_ctrl_c

from pybernstop._kernels.network import LAYERS
from pybernstop._threads import thread_map
from pybernstop.denoiser import denoise, network

kinds = st.sampled_from(KINDS)
shapes = st.tuples(st.integers(1, 70), st.integers(1, 70)) | st.tuples(st.integers(1, 200))


@pytest.fixture(params=LAYERS)
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(network, "LAYER", LAYERS[request.param])


@pytest.fixture
def pytorch(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


def assert_agrees(found, expected):
    """The mean and the variance, each to 1e-4 of its range."""
    for ours, theirs in zip(found[:2], expected, strict=True):
        assert np.abs(ours - theirs).max() <= 1e-4 * (np.ptp(theirs) or theirs.max())


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("kind", ["poisson", "binomial", "bright patch", "hole"])
def test_agrees_with_the_stored_example(kind):
    with np.load(EXAMPLE) as stored:
        data = {key.split(": ")[1]: stored[key] for key in stored if key.startswith(kind)}
    expected = data.pop("expected")
    assert_agrees(denoise(**data), expected)


@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_pytorch_on_each_kind_of_data(kind):
    data = measure(kind, (90, 101))
    assert_agrees(denoise(**data), oracle(**data))


# From 640 rows the tiles are staggered, and the tallest of these go round every ring.
@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize(
    "shape", [(1, 1), (5,), (7, 1), (32, 32), (33, 210), (1100, 150), (3, 7000)]
)
def test_agrees_with_pytorch_at_any_size(shape):
    data = measure("poisson", shape, seed=1)
    assert_agrees(denoise(**data), oracle(**data))


@pytest.mark.usefixtures("pytorch")
def test_agrees_with_pytorch_without_any_exposure():
    assert_agrees(denoise(np.zeros((9, 40)), 0.0), oracle(np.zeros((9, 40)), 0.0))


def test_streaming_is_exact_so_that_a_periodic_image_has_a_periodic_result():
    period = 192
    counts = np.tile(measure("poisson", (period, 160))["counts"], (9, 1))
    inner = denoise(counts).mean[3 * period : -3 * period]
    assert_array_equal(inner[period:], inner[:-period])


def test_standing_a_wide_image_on_its_end_changes_nothing(monkeypatch):
    data = measure("binomial", (40, 90))
    data["sums"] = [data["counts"] * scene((40, 90))]
    lying = denoise(**data)
    monkeypatch.setattr(network, "LONGEST_ROW", 64)
    for standing, expected in zip(denoise(**data), lying, strict=True):
        assert_allclose(standing, expected, rtol=1e-4)
        assert standing.flags.c_contiguous


@given(kinds, shapes.filter(lambda shape: np.prod(shape) > 1), st.sampled_from([0, 0.01, 5]))
def test_the_result_lies_within_the_pixels_own_rates(kind, shape, floor):
    data = measure(kind, shape)
    exposure = np.broadcast_to(data["exposure"], shape)
    data["counts"] = data["counts"] + floor * exposure * (kind != "binomial")
    own, mean = data["counts"][exposure > 0] / exposure[exposure > 0], denoise(**data).mean
    assert own.min() * (1 - 1e-3) <= mean.min() <= mean.max() <= own.max() * (1 + 1e-3)


PADDED = pytest.mark.xfail(strict=True, reason="by definition, padding is 1e-12 of a dark pixel")


@pytest.mark.parametrize(
    "exposure",
    [pytest.param(np.ones(1), marks=PADDED), np.pad(np.zeros((200, 200)), 30, constant_values=1)],
)
def test_the_result_lies_within_them_where_nearly_all_is_missing(exposure):
    assert denoise(0.01 * exposure, exposure).mean.min() >= 0.01 * (1 - 1e-3)


@given(kinds, shapes, st.floats(-12, 12))
def test_the_result_scales_with_exposure(kind, shape, decades):
    data, factor = measure(kind, shape), 10**decades
    scaled = denoise(**{name: x if name == "counts" else x * factor for name, x in data.items()})
    found = denoise(**data)
    assert_allclose(scaled.mean * factor, found.mean, rtol=1e-5)
    assert_allclose(scaled.variance * factor**2, found.variance, rtol=1e-4)


@pytest.mark.parametrize("share", [1.0, 0.5, 0.002])
@pytest.mark.parametrize("curvature", [None, -1.0, 1.0])
def test_extreme_counts_and_exposures_give_finite_results(share, curvature):
    rng = np.random.default_rng(2)
    counts = np.where(rng.random((50, 60)) < share, 2**53, 0)
    for exposure in 1e-12, 1e12, 10 ** rng.uniform(-12, 12, counts.shape):
        mean, variance, _ = denoise(counts, exposure, curvature)
        assert np.isfinite([mean, variance]).all()
        assert mean.min() >= 0
        assert variance.min() > 0


@given(st.tuples(st.integers(100, 260), st.integers(65, 130)), st.integers(2, 6))
@example((1300, 70), 3)
def test_the_number_of_threads_changes_nothing(shape, workers):
    counts = measure("poisson", shape)["counts"]
    assert_array_equal(denoise(counts, workers=workers)[:2], denoise(counts)[:2])


def test_calls_from_several_threads_do_not_disturb_each_other():
    images = [measure("poisson", (60 + seed, 64), seed)["counts"] for seed in range(8)]
    for found, counts in zip(thread_map(denoise, images, 4), images, strict=True):
        assert_array_equal(found.mean, denoise(counts).mean)


@pytest.mark.parametrize("kind", ["poisson", "hole", "binomial"])
def test_sums_are_averaged_with_the_weights_of_the_counts(kind):
    data = measure(kind, (45, 70))
    counts, exposure = data["counts"], np.broadcast_to(data["exposure"], (45, 70))
    marks = counts * np.cos(np.arange(70))
    found = denoise(**data, sums=[counts, exposure, marks, 2 * counts - 3 * marks])
    assert_array_equal(found[:2], denoise(**data)[:2])
    assert_array_equal(found.carried[0], found.mean)
    assert_allclose(found.carried[1], 1, rtol=1e-3)
    assert_allclose(found.carried[3], 2 * found.mean - 3 * found.carried[2], atol=1e-5)


def test_what_a_pixel_without_exposure_holds_is_ignored():
    data = measure("hole", (30, 40))
    seen = data["exposure"] > 0
    clean = denoise(**data, curvature=0.1, sums=[data["counts"]])
    junk, curvature = np.where(seen, data["counts"], np.nan), np.where(seen, 0.1, np.nan)
    found = denoise(junk, data["exposure"], curvature, sums=[junk])
    assert_allclose(found.mean, clean.mean, rtol=1e-3)
    assert_allclose(found.carried, clean.carried, rtol=1e-3)


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">i4", np.float16, np.uint64])
def test_takes_any_type_and_layout_and_leaves_it_alone(dtype):
    plain = np.minimum(measure("poisson", (20, 30))["counts"], 1).astype(float)
    counts = np.asfortranarray(plain[::-1].astype(dtype))[::-1]
    counts.flags.writeable = False
    assert_array_equal(denoise(counts, np.full((20, 1), 3, np.uint8)).mean, denoise(plain, 3).mean)


@pytest.mark.parametrize(
    ("counts", "sums", "message"),
    [
        (np.ones((2, 3, 4)), None, "a line or an image"),
        (np.ones((0, 4)), None, "empty"),
        (np.ones((3, 4)), np.ones((3, 4)), "sums must have"),
    ],
)
def test_refuses_other_shapes(counts, sums, message):
    with pytest.raises(ValueError, match=message):
        denoise(counts, sums=sums)


@pytest.mark.parametrize(("shape", "longer"), [((8000,), (24000,)), ((900, 256), (2700, 256))])
def test_working_memory_does_not_grow_with_the_length(shape, longer):
    def peak(shape):
        counts = np.ones(shape, np.uint8)
        with traced() as memory:
            denoise(counts)
        return memory.peak

    denoise(np.ones(shape[-1]))  # loads the weights
    assert peak(longer) - peak(shape) < 32 * (np.prod(longer) - np.prod(shape))


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_it_before_the_end(workers, monkeypatch):
    streams = []

    class Watched:
        def __init__(self, *shapes, stream=network.Stream):
            streams.append(stream(*shapes))
            self.add, self.start, self.once = streams[0].add, streams[0].start, threading.Lock()

        finished = property(lambda self: streams[0].finished)

        def advance(self, worker):
            progressed = streams[0].advance(worker)
            if progressed and self.once.acquire(blocking=False):
                press_ctrl_c()
            return progressed

    monkeypatch.setattr(network, "Stream", Watched)
    with pytest.raises(KeyboardInterrupt):
        denoise(np.ones((2000, 1000), np.uint8), workers=workers)
    assert not streams[0].finished


def test_a_worker_gives_up_when_its_caller_has_failed():
    begun, outcome = threading.Event(), []

    def task(fails):
        if fails:
            begun.wait()
            raise ZeroDivisionError
        begun.set()
        try:
            denoise(np.ones((2000, 1000), np.uint8))
        except CancelledError:
            outcome.append("gave up")

    with pytest.raises(ZeroDivisionError):
        thread_map(task, [True, False], 2)
    assert outcome == ["gave up"]
