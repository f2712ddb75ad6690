"""Speed beside the peers, at equal accuracy; and every feature, small and large. Run it alone."""

import math
from functools import partial

import numpy as np
import solver_peers
import stopping_peers
from denoising_peers import anscombe_bm3d
from feature_speed import features, files, histograms, start_up, ten_times, threads
from kernel_speed import kernels
from report import run, target
from scenes import cells, experiment, gaussian, measured, picture, plant, scene, simulated
from scipy import ndimage, special
from timing import best_time, one_core, time_to_reach

import pybernstop as bs

reconstruct = partial(bs.reconstruct, workers=1)


def ratio(name, ours, peer, goal):
    target(f"{name}: {1e3 * ours:.4g} ms against {1e3 * peer:.4g}", peer / ours, at_least=goal)
    return peer / ours


def variation(x):
    return sum(np.abs(np.diff(x, axis=axis)).sum() for axis in range(x.ndim))


def _prox_ratio(name, y, weight, tol):
    def objective(x):
        return np.sum((x - y) ** 2) / 2 + weight * variation(x)

    goal = (1 + tol) * objective(bs.prox_tv(y, weight, tol=1e-9))
    ours = partial(bs.prox_tv, y, weight, tol=tol, workers=1)
    assert objective(ours()) <= goal
    # Of prox_tv's six methods, this is by far the fastest to either gap.
    peer = time_to_reach(
        solver_peers.prox_tv(y, weight, "kolmogorov"), lambda x: objective(x) <= goal
    )
    return ratio(f"{name}, weight {weight}, gap {tol:g}", best_time(ours), peer, 5)


@one_core()
def prox():
    """The TV prox, against prox_tv."""
    from skimage import data

    rng = np.random.default_rng(0)
    y = data.camera() / 255 + 0.1 * rng.standard_normal((512, 512))
    ratios = [_prox_ratio("camera", y, w, tol) for w in (0.1, 0.5) for tol in (1e-4, 1e-6)]
    target("geometric mean", math.prod(ratios) ** 0.25, at_least=10)
    _prox_ratio(
        "coins 303×384", data.coins() / 255 + 0.05 * rng.standard_normal((303, 384)), 0.04, 1e-5
    )
    _prox_ratio(
        "cat 701×701", picture("cat", 701) + 0.2 * rng.standard_normal((701, 701)), 0.3, 1e-5
    )
    _prox_ratio("moon 64×64", picture("moon", 64) + 0.1 * rng.standard_normal((64, 64)), 0.1, 1e-6)


@one_core()
def line():
    """Exact TV on 10⁶ samples, against prox_tv's best method."""
    import prox_tv

    rng = np.random.default_rng(0)
    noise = rng.standard_normal(10**6)
    steps, walk = np.repeat(3 * rng.standard_normal(1000), 1000), np.cumsum(noise[::-1]) / 10
    for name, y in (("steps", steps + noise), ("walk", walk + noise)):
        for weight in (0.1, 1, 10):
            np.testing.assert_allclose(bs.prox_tv(y, weight), prox_tv.tv1_1d(y, weight), atol=1e-7)
            methods = "condat", "hybridtautstring", "dp"
            peer = min(
                best_time(partial(prox_tv.tv1_1d, y, weight, method=m), 0.3) for m in methods
            )
            ratio(
                f"{name}, weight {weight}", best_time(partial(bs.prox_tv, y, weight), 0.3), peer, 1
            )


@one_core()
def deblurring():
    """Poisson deblurring to F* + 0.52, against SCICO and ODL; and the cost of finite r."""
    from skimage import data

    psf, truth = gaussian(9, 1.5), data.camera()[::2, ::2] * (30 / 255)
    counts = np.random.default_rng(0).poisson(ndimage.convolve(truth, psf, mode="constant"))

    def objective(x):
        mean = ndimage.convolve(x, psf, mode="constant")
        return np.sum(mean - special.xlogy(counts, mean)) + 0.1 * variation(x)

    model = {"psf": psf, "boundary": "zero", "dispersion": math.inf}
    ours = partial(reconstruct, counts, method="tv", weight=0.1, **model)
    goal = objective(ours(tol=1e-9).image) + 0.52
    assert objective(ours().image) <= goal
    for make, wanted in ((solver_peers.scico, 4), (solver_peers.odl, 30)):
        peer = time_to_reach(make(counts, psf.sum(axis=0), 0.1), lambda x: objective(x) <= goal)
        ratio(make.__name__, best_time(ours), peer, wanted)

    _, counts, model = experiment("III", 0)
    solve = partial(reconstruct, counts, method="tv", **model)
    overdispersed = best_time(partial(solve, dispersion=9, weight=0.004))
    for label, weight in (("the same", 0.004), ("its best", 0.03)):
        poisson = best_time(partial(solve, dispersion=math.inf, weight=weight))
        ratio(f"III, against Poisson at {label} weight", overdispersed, poisson, 0.5)


@one_core()
def binomial():
    """Binomial TV to a gap of 1e-6, against CVXPY."""
    for size in (100, 256):
        counts = simulated("phantom", 200, size=size).counts

        def objective(p, k=counts):
            return 80 * variation(p) - np.sum(special.xlogy(k, p) + special.xlog1py(200 - k, -p))

        ours = partial(reconstruct, counts, 200, method="tv", weight=80, tol=1e-6)
        peer = solver_peers.cvxpy(counts, 200, 80)
        least = objective(peer())
        assert objective(ours().image) <= least + 1e-6 * (objective(counts / 200) - least)
        ratio(f"{size}×{size}", best_time(ours), best_time(peer), 300)


@one_core()
def denoising():
    """The patch filter and the default, with all their choosing, against BM3D."""
    cases = [simulated("coins", 50, size=size) for size in (64, 301)]
    for case in ([cells(), plant()] if measured("cells") and measured("pulses") else []) + cases:
        peer = best_time(partial(anscombe_bm3d, case.counts, case.trials, threads=1))
        for method, wanted in (("patch", 8), ("auto", 30)):
            ours = best_time(partial(reconstruct, case.counts, case.trials, method=method))
            ratio(f"{case.name}, {len(case.counts)}², {method}", ours, peer, wanted)


@one_core()
def stopping():
    """Design and simulation, against plain NumPy."""
    prior = bs.Beta(2, 152)
    for method in ("optimal", "threshold"):
        ours = partial(bs.design, prior, 200, method=method)
        peer = partial(stopping_peers.design_in_numpy, prior, 200, method)
        np.testing.assert_allclose(ours().mse(), peer(), rtol=1e-9)
        ratio(f"design, {method}", best_time(ours), best_time(peer), 30)
    binomial = partial(np.random.default_rng(0).binomial, 200)
    for name, side in (("phantom", 64), ("phantom", 300), ("phantom", 2000), ("camera", 512)):
        truth = scene(name, side)
        ours = partial(bs.simulate, bs.design(prior, 200, scene=truth), truth, workers=1)
        peer = best_time(partial(binomial, truth))
        ratio(f"simulate, {name} {side}²", best_time(ours), peer, 1 / 1.4)


if __name__ == "__main__":
    run(
        __doc__,
        prox,
        line,
        deblurring,
        binomial,
        denoising,
        stopping,
        threads,
        ten_times,
        start_up,
        kernels,
        features,
        histograms,
        files,
    )
