"""OpenBLAS has one thread while pybernstop's own threads may run, and its setting is restored."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import dask.array as da
import numpy as np
import pytest

import pybernstop as bs
from pybernstop import _threads

RNG = np.random.default_rng(0)
SCENE = np.linspace(0.02, 0.3, 24) * np.ones((24, 1))
TRIALS = RNG.integers(20, 60, SCENE.shape)
COUNTS = RNG.binomial(TRIALS, SCENE)
MOVIE = RNG.poisson(10 * SCENE, (6, 24, 24))
DECAYS = RNG.poisson(np.exp(-np.arange(32) / 4), (16, 16, 32))


@pytest.fixture
def count_blas_threads():
    """OpenBLAS starts with three threads. This gives a function for their number now."""
    openblas = _threads.find_openblas()
    if not openblas.info():
        pytest.skip("NumPy does not use OpenBLAS with threads of its own")
    original = _threads.set_blas_threads(3)
    yield lambda: max(library["num_threads"] for library in openblas.info())
    _threads.set_blas_threads(original)


def scan():
    scanner = bs.Scan(SCENE.shape, 40)
    while (extra := scanner.ask()) is not None:
        scanner.tell(RNG.binomial(extra, SCENE), extra)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(lambda: bs.reconstruct(MOVIE, axes=(0, 1, 2)), id="movie"),
        pytest.param(lambda: bs.reconstruct(MOVIE, psf=1.0), id="stack"),
        pytest.param(lambda: bs.reconstruct(da.from_array(MOVIE), psf=1.0).compute(), id="Dask"),
        pytest.param(lambda: bs.measure(COUNTS, np.ones_like(COUNTS), TRIALS), id="measure"),
        pytest.param(lambda: bs.plan(COUNTS[0], TRIALS[0], block=4), id="plan"),
        pytest.param(lambda: bs.lifetime(DECAYS, period=12.5), id="lifetime"),
        pytest.param(lambda: bs.depth(DECAYS, pulse=2), id="depth"),
        pytest.param(scan, id="Scan"),
    ],
)
def test_blas_has_one_thread_wherever_work_is_shared_out(job, count_blas_threads, monkeypatch):
    seen = []
    monkeypatch.setattr(_threads, "check_abandoned", lambda: seen.append(count_blas_threads()))
    job()
    assert set(seen) == {1}
    assert count_blas_threads() == 3


def test_the_setting_returns_when_the_last_of_two_calls_ends(count_blas_threads):
    second_began, first_ended = Event(), Event()

    def wait_for_the_first(_):
        second_began.set()
        assert first_ended.wait(60)
        assert count_blas_threads() == 1
        raise KeyError

    with ThreadPoolExecutor(1) as pool:
        second = []

        def start_the_second(_):
            second.append(pool.submit(bs.reconstruct, COUNTS, TRIALS, callback=wait_for_the_first))
            assert second_began.wait(60)

        bs.reconstruct(COUNTS, TRIALS, callback=start_the_second)
        first_ended.set()
        with pytest.raises(KeyError):
            second[0].result()
    assert count_blas_threads() == 3
