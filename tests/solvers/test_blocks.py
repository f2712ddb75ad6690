"""Cutting the TV solvers' work into blocks, slabs and threads changes none of its results."""

import math
import threading

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import pybernstop as bs
from pybernstop import _threads
from pybernstop.model.convolution import Convolution
from pybernstop.solvers import grid as grids
from pybernstop.solvers.grid import Flows, Grid
from pybernstop.solvers.pyramid import coarsen_grid, prolong

pytestmark = pytest.mark.filterwarnings("ignore::pybernstop.ConvergenceWarning")


def counts_of(shape):
    rng = np.random.default_rng(0)
    return rng.poisson(1 + 5 * (np.indices(shape).sum(axis=0) // 23 % 2))


def random_flows(grid, rng):
    """Flows of which about half are at their bounds, and 0 where an edge would leave the array."""
    flows = Flows(grid, np.float32, workers=3)
    for axis, values in zip(grid.axes, flows.values, strict=True):
        values[:] = rng.uniform(-2, 2, grid.size).clip(-1, 1)
        np.moveaxis(values.reshape(grid.shape), axis, 0)[-1] = 0
    return flows


@pytest.mark.parametrize("shape", [(100_000,), (700, 401), (70, 50, 41), (1, 300, 300)])
def test_regions_are_the_connected_components_of_the_unsaturated_edges(shape):
    rng, grid = np.random.default_rng(0), Grid(shape)
    flows, (image, steps) = random_flows(grid, rng), 1 + rng.random((2, grid.size), np.float32)
    graph = sparse.coo_array((grid.size, grid.size))
    for axis, stride, values in zip(grid.axes, grid.strides, flows.values, strict=True):
        inner = np.indices(shape)[axis].ravel() < shape[axis] - 1
        near = np.flatnonzero(inner & (np.abs(values) < 1))
        graph += sparse.coo_array((np.ones(near.size), (near, near + stride)), graph.shape)
    labels = connected_components(graph, directed=False)[1]
    means = np.bincount(labels, image / steps) / np.bincount(labels, 1 / steps)
    np.testing.assert_allclose(flows.average_regions(image, steps), means[labels], rtol=1e-6)


@pytest.mark.parametrize("shape", [(600, 502), (40, 30, 64)])
def test_prolonged_flows_spread_each_coarse_pixels_outflow_evenly(shape):
    coarse = random_flows(coarsen_grid(Grid(shape)), np.random.default_rng(0))
    fine = Flows(Grid(shape), np.float32, workers=3)
    prolong(coarse, fine)
    expected = coarse.divergence(0.5, slice(0, coarse.grid.size)).reshape(coarse.grid.shape)
    expected = np.kron(expected, np.ones((2,) * len(shape))).ravel()
    np.testing.assert_allclose(fine.divergence(1, slice(0, expected.size)), expected, atol=1e-6)


@pytest.mark.parametrize("boundary", ["zero", "reflect"])
@pytest.mark.parametrize(
    ("shape", "sides"),
    [((150, 130), (21, 4)), ((5, 1100), (12, 3)), ((3000,), (6,)), ((20, 30, 41), (4, 3, 2))],
)
def test_the_fused_kernel_does_what_its_parts_do(shape, sides, boundary, monkeypatch):
    options = {"psf": np.random.default_rng(1).random(sides) ** 3, "boundary": boundary}
    options["psf"][tuple(side // 2 for side in sides)] = 2
    options |= {"method": "tv", "weight": 0.3, "dispersion": 9, "axes": range(len(shape))}
    fused = bs.reconstruct(counts_of(shape), max_iter=45, **options)
    monkeypatch.setattr(Convolution, "row_filters", lambda *_: ())
    by_parts = bs.reconstruct(counts_of(shape), max_iter=45, **options)
    np.testing.assert_array_equal(fused.image, by_parts.image)


@pytest.mark.parametrize("psf", [None, np.outer([1, 3, 2, 1], [1, 2, 1])])
@pytest.mark.parametrize("dispersion", [9, math.inf])
def test_threads_do_not_change_a_solve(psf, dispersion, monkeypatch):
    for module in (_threads, grids):  # so that a small image is shared out
        monkeypatch.setattr(module, "THREAD_PIXELS", 1000)
    options = {"method": "tv", "weight": 0.3, "psf": psf, "dispersion": dispersion, "max_iter": 50}
    one, three = (bs.reconstruct(counts_of((530, 257)), workers=n, **options) for n in (1, 3))
    np.testing.assert_array_equal(one.image, three.image)
    assert (one.objective, one.residual) == (three.objective, three.residual)


def test_blocks_do_not_change_the_minimum(monkeypatch):
    counts, background = counts_of((40, 64)), np.zeros((40, 64))
    background[25:] = 0.5  # so that the first blocks have none
    options = {"method": "tv", "weight": 0.3, "dispersion": 9, "background": background}
    whole = bs.reconstruct(counts, **options)
    monkeypatch.setattr(_threads, "block_size", lambda count: 300)
    np.testing.assert_allclose(bs.reconstruct(counts, **options).image, whole.image, atol=1e-3)


def test_a_shared_pool_serves_nested_maps_and_leaves_no_thread():
    def nested(n):
        return sum(_threads.thread_map(abs, [-n, n], 2))

    before = threading.active_count()
    with _threads.thread_pool(2):
        assert _threads.thread_map(nested, [1, 2, 3], 2) == [2, 4, 6]
        assert before < threading.active_count() <= before + 2
    assert threading.active_count() == before
