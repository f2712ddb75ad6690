import dask
import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

import pybernstop as bs
from pybernstop import estimation
from pybernstop.methods.selection import excerpt
from pybernstop.tiling import blocks

SCENE = np.tile(0.01 + 0.1 * bs.shepp_logan(70), (4, 4))[:270, :250]
COUNTS = np.random.default_rng(0).binomial(100, SCENE)


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes a modest image a mosaic."""
    monkeypatch.setattr(excerpt, "_PIXELS", 16_000)
    monkeypatch.setitem(excerpt._SIDES, 2, (64, 64))
    monkeypatch.setitem(blocks._LONGEST_TILE, 2, 128)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("options", [{}, {"method": "tv", "psf": np.ones((3, 4)), "tol": 1e-4}])
def test_tiles_share_one_choice_and_show_no_seams(options):
    mask = np.random.default_rng(1).random(SCENE.shape) < 0.01
    whole = bs.reconstruct(COUNTS, 100, mask=mask, **options)
    tiled = bs.reconstruct(da.from_array(COUNTS, (100, 77)), 100, mask=mask, **options)
    assert tiled.image.numblocks == (2, 2)
    image, weight, converged = dask.compute(tiled.image, tiled.weight, tiled.converged)
    assert (weight, converged) == (whole.weight, True)
    errors = [(x - SCENE) ** 2 for x in (image, whole.image)]
    assert errors[0].mean() == pytest.approx(errors[1].mean(), 0.012)
    assert errors[0][126:130].mean() == pytest.approx(errors[1][126:130].mean(), 0.1)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("shape", [(3, 20, 20), SCENE.shape])
def test_nothing_is_read_until_it_is_asked_for(shape):
    def unreadable(block):
        raise OSError("read")

    counts = da.zeros(shape, dtype=int).map_blocks(
        unreadable, meta=np.zeros((0,) * len(shape), int)
    )
    result = bs.reconstruct(counts, counts)
    assert result.image.shape == shape
    with pytest.raises(OSError, match="read"):
        result.image.compute()


@pytest.mark.usefixtures("small_tiles")
def test_tiles_give_the_error_and_the_ignored_pixels_too():
    mask = da.from_array(np.random.default_rng(1).random(SCENE.shape) < 0.01, 50)
    background = np.linspace(0, 0.01, 250)
    whole = bs.reconstruct(COUNTS, 100, mask=mask.compute(), background=background)
    tiled = bs.reconstruct(da.from_array(COUNTS, 90), 100, mask=mask, background=background)
    error, ignored, blend = dask.compute(tiled.error, tiled.ignored, tiled.blend)
    assert np.median(abs(error / whole.error - 1)) < 0.01
    np.testing.assert_array_equal(ignored, whole.ignored)
    assert blend == {"learned": 1.0}
    assert "lazy" in repr(tiled)
    assert bs.reconstruct(da.from_array(COUNTS), 100, method="tv").error is None


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("shape", "chunks", "loads", "fits"),
    [((6, 20, 20), (3, 10, 20), 4, 6), ((2, *SCENE.shape), (1, 90, 250), 6, 2 * 4)],
    ids=["stack", "two mosaics"],
)
def test_no_chunk_is_loaded_and_no_tile_is_made_more_than_it_must(
    shape, chunks, loads, fits, monkeypatch
):
    calls, fit = [], estimation.posterior
    monkeypatch.setattr(
        estimation, "posterior", lambda *a, **k: calls.append("fit") or fit(*a, **k)
    )
    counts = da.ones(shape, chunks=chunks, dtype=int)
    counts = counts.map_blocks(lambda block: calls.append("load") or block, meta=counts._meta)
    result = bs.reconstruct(counts, counts + 9)
    calls.clear()
    dask.compute(result.image, result.error, result.weight, result.method, scheduler="sync")
    assert (calls.count("load"), calls.count("fit")) == (loads, fits)


def test_the_graph_grows_with_the_number_of_tiles():
    results = (bs.reconstruct(da.zeros((n, n), chunks=2048, dtype="u2")) for n in (4096, 16384))
    small, large = (len(result.image.__dask_graph__()) for result in results)
    assert large < 1.3 * 16 * small


def test_trials_of_the_wrong_shape_are_refused_at_once():
    with pytest.raises(ValueError, match="trials has shape"):
        bs.reconstruct(da.from_array(COUNTS), np.ones((3, 3)))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_stack_on_a_cluster_is_the_stack_in_memory():
    frames = np.stack([COUNTS[:40, :50], 0 * COUNTS[:40, :50], COUNTS[40:80, :50]], axis=-1)
    expected = bs.reconstruct(frames, 100, axes=(0, 1))
    result = bs.reconstruct(da.from_array(frames, (25, 50, 1)), 100, axes=(0, 1))
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        image, weight = dask.compute(result.image, result.weight)
    np.testing.assert_array_equal(image, expected.image)
    np.testing.assert_array_equal(weight, expected.weight)


def test_a_lazy_result_is_computed_or_summarised_whole():
    counts = np.ma.masked_greater(COUNTS[:40].reshape(2, 40, -1), 12)
    deferred, expected = bs.reconstruct(da.from_array(counts), 100), bs.reconstruct(counts, 100)
    np.testing.assert_array_equal(deferred.compute().error, expected.error)
    assert deferred.summary() == expected.summary()


@pytest.mark.parametrize("counts", [da.zeros((0, 9)), da.ones((9, 9))[da.ones(9, dtype=bool)]])
def test_an_empty_or_unknown_shape_is_refused(counts):
    with pytest.raises(ValueError, match="empty, or of unknown size"):
        bs.reconstruct(counts)


@pytest.mark.parametrize("frames", [0, 2])
def test_a_tile_has_the_frames_of_its_volume_whatever_its_own_shape(frames, monkeypatch):
    monkeypatch.setattr(excerpt, "_PIXELS", 1)
    monkeypatch.setitem(excerpt._SIDES, 3, (4, 8, 8))
    monkeypatch.setitem(blocks._LONGEST_TILE, 3, 40)
    monkeypatch.setitem(blocks._OVERLAP, 3, 4)
    shape = (48, 48, 48) if frames == 0 else (96, 96, 40)
    lit = np.moveaxis(np.broadcast_to(np.arange(shape[frames]) % 2, shape), 2, frames)
    counts = da.from_array(np.random.default_rng(0).poisson(lit))
    image = bs.reconstruct(counts, method="learned", axes=(0, 1, 2)).image.compute()
    assert not image[lit == 0].any()
