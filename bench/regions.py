"""`measure`: the coverage of its intervals, its bias after adaptive acquisition, and its speed."""

import itertools
import time
import warnings

import numpy as np
from detectors import expose
from report import run, target
from scipy import ndimage

import pybernstop as bs

# Each takes coordinates from −0.5 to 0.5 across a region.
PATTERNS = {
    "even": lambda y, x, rng: np.ones(x.shape),
    "slope": lambda y, x, rng: 1 + 9 * (x + 0.5),
    "edge": lambda y, x, rng: np.where(x > 0.2, 20, 1),
    "grain": lambda y, x, rng: rng.lognormal(0, 0.55, x.shape),
    "spot": lambda y, x, rng: 1 + 40 * np.exp(-(x**2 + y**2) / 0.024),
    "specks": lambda y, x, rng: np.where(rng.random(x.shape) < 0.1, 10, 1),
}


def tiles(side, across):
    """Labels for a square of `across` × `across` square regions."""
    return np.kron(np.arange(1, across**2 + 1).reshape(across, -1), np.ones((side, side), int))


def acquire(rule, scene, rng):
    """The counts and trials from a stopping rule or, given a budget, from a `Scan`."""
    if isinstance(rule, bs.Rule):
        return bs.simulate(rule, scene, rng=rng, workers=1)
    scan = bs.Scan(scene.shape, rule, workers=1)
    while (plan := scan.ask()) is not None:
        scan.tell(rng.binomial(plan, scene), plan)
    return scan.counts, scan.trials


def adaptive():
    """Regions of 36, 196 and 3,025 pixels: the bias of the mean / the coverage, in percent."""
    rng = np.random.default_rng(7)
    rules = {
        "Scan": 150,
        "design": bs.design(bs.Beta(1, 49), 60),
        "five detections": bs.Rule.until_detections(5, max_trials=5000),
        "first photon": bs.Rule.until_detections(1, max_trials=2000),
    }
    print(" " * 24 + "".join(f"{kind:>11}" for kind in PATTERNS))
    found = {name: [] for name in rules}
    for name, (side, across) in itertools.product(rules, [(6, 18), (14, 10), (55, 4)]):
        labels = tiles(side, across)
        y, x = (np.indices(labels.shape) % side + 0.5) / side - 0.5
        for pattern in PATTERNS.values():
            scene = pattern(y, x, rng)
            scene = 0.02 * scene / scene.mean()
            truth = ndimage.mean(scene, labels, np.arange(1, across**2 + 1))
            counts, trials = acquire(rules[name], scene, rng)
            regions = bs.measure(counts, labels, trials, workers=1)
            lower, upper = regions.interval()
            covered = np.mean((lower <= truth) & (truth <= upper))
            found[name].append((100 * np.mean(regions.mean / truth - 1), 100 * covered))
        cells = (f"{bias:+7.1f}/{covered:3.0f}" for bias, covered in found[name][-len(PATTERNS) :])
        print(f"  {name:16}{side**2:6}" + "".join(cells), flush=True)
    for name, cases in found.items():
        (bias, covered), planned = np.abs(cases).T, name in ("Scan", "design")
        target(f"{name}: mean bias", bias.mean(), at_most=3 if planned else 10)
        if planned:
            target(f"{name}: greatest bias", bias.max(), at_most=7)
        target(f"{name}: mean coverage", covered.mean(), at_least=90 if planned else 83)


def speed():
    """The time for 4,096 regions of 36 pixels, over that of reconstructing their image."""
    labels = tiles(6, 64)
    scene = np.full(labels.shape, 0.02)

    def fastest(function, *arguments):
        times = []
        for _ in range(3):
            start = time.process_time()
            function(*arguments, workers=1)
            times.append(time.process_time() - start)
        return min(times)

    for name, rule in ("fixed dwell", bs.Rule.fixed(60)), ("design", bs.design(bs.Beta(1, 49), 60)):
        counts, trials = bs.simulate(rule, scene, rng=0)
        ratio = fastest(bs.measure, counts, labels, trials) / fastest(
            bs.reconstruct, counts, trials
        )
        target(name, ratio, at_most=10)


def coverage():
    """The share of 4,096 regions of 25 pixels whose 95% interval holds their mean, in percent."""
    rng, found = np.random.default_rng(3), []
    labels = tiles(5, 64)
    brightness = np.where(labels > 2048, 3, 1)  # so that a camera's line can be fitted

    def binomial(photons):
        return [rng.binomial(2 * photons, 0.02, labels.shape), 2 * photons], {}, 0.02

    def camera(name, photons, known):
        frame, truth, noise = expose(name, brightness * photons / 25, rng)
        return [frame], {"noise": noise if known else "auto"}, truth[::5, ::5].ravel()

    def counted(photons, background=0.0, dispersion=np.inf):
        scene = np.full(labels.shape, photons / 25)
        model = {"background": background * photons / 25, "dispersion": dispersion}
        return [bs.simulate_counts(scene, **model, rng=rng)], model, photons / 25

    cases = {
        "Poisson": counted,
        "Poisson, as much background": lambda n: counted(n, background=1),
        "negative binomial, r = 2": lambda n: counted(n, dispersion=2),
        "fixed dwell": binomial,
    }
    for name in "sCMOS", "EMCCD", "analogue PMT":
        cases[f"{name}, known"] = lambda n, name=name: camera(name, n, True)
        cases[f"{name}, found"] = lambda n, name=name: camera(name, n, False)
    for name, case in cases.items():
        shares = []
        for photons in 10, 30, 100, 1000, 10_000:
            (counts, *trials), options, truth = case(photons)
            lower, upper = bs.measure(counts, labels, *trials, **options).interval()
            shares.append(100 * np.mean((lower <= truth) & (truth <= upper)))
        print(f"  {name:30}" + "".join(f"{share:7.1f}" for share in shares), flush=True)
        found += shares
    target("least coverage", min(found), at_least=94)
    target("most coverage", max(found), at_most=98)


def spots():
    """Rare faint spots: why their numbers come neither from the image nor from a fitted prior."""
    rng = np.random.default_rng(5)
    rows, columns = np.indices((384, 384))
    centres = (rows % 24 == 12) & (columns % 24 == 12)
    labels = ndimage.label(ndimage.maximum_filter(centres, 9))[0]
    truth = 1 + ndimage.gaussian_filter(15.0 * centres, 1.3)
    counts, light = rng.poisson(truth), truth[labels > 0].mean() - 1
    for name, mean in {
        "the image": bs.reconstruct(counts).image[labels > 0].mean(),
        "measure": bs.measure(counts, labels).mean.mean(),
    }.items():
        print(f"  15 photons, on 1 a pixel: {name} has {(mean - 1) / light:.0%} of their light")
    scene = 0.01 + ndimage.gaussian_filter(1.0 * centres, 1.3)
    counts = rng.binomial(100, scene)
    lower, upper = bs.estimate(counts, 100, bs.fit_prior(counts, 100)).interval(0.95)
    covered, bright = (lower <= scene) & (scene <= upper), scene > 0.03
    print(
        f"  estimate covers {covered.mean():.0%} of all, and {covered[bright].mean():.0%} in spots"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, coverage, adaptive, spots, speed)
