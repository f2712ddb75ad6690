"""Lifetime and depth, against the usual filters at their best settings."""

import itertools
import time
import tracemalloc

import numpy as np
from report import decibels, run, target
from scenes import measured, picture
from scipy import ndimage, stats

import pybernstop as bs

PERIOD, BINS = 12.5, 256  # ns
RANGE, BIN_WIDTH, PULSE = 1024, 0.012, 135 / 80  # bins of 80 ps, metres, and σ in bins
LEVELS = (10, 2), (2, 10), (2, 50), (1, 100)  # photons a pixel: signal, background
ART_TARGETS = 0.008, 0.034, 0.045, 0.097


def decay(tau):
    """Each lifetime's histogram, for a Gaussian response of σ = 0.1 ns."""
    taus, index = np.unique(np.round(tau, 2), return_inverse=True)
    edges = np.linspace(0, PERIOD, BINS + 1) + PERIOD * np.arange(30)[:, None, None]
    shares = np.diff(stats.exponnorm.cdf(edges, taus[:, None] / 0.1, 1.03, 0.1)).sum(0)
    return shares[index.reshape(np.shape(tau))]


def dyes():
    """Mean histograms of 128×128 pixels."""
    coins, tissue, cat = (picture(name)[..., None] for name in ("coins", "tissue", "cat"))
    patches = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 6) > 0
    return {
        "objects of 3 ns in 1 ns": (coins + 0.05) * decay(np.where(coins[..., 0] > 0.45, 3, 1)),
        "two stains, mixed": tissue * decay(0.5) + (1 - tissue) ** 2 * decay(3),
        "patches unlike the intensity": (cat + 0.1) * decay(np.where(patches, 2.5, 1.5)),
    }


def phasor_cases(level):
    """Names, counts, the reference phasor, its weights, and the variance of its own noise."""
    rng = np.random.default_rng(0)
    for name, mean in dyes().items():
        photons = mean.sum(-1)
        yield name, rng.poisson(mean * level / photons.mean()), sums(mean) / photons, photons, 0
    for name in "pulses/plant.ptu", "lifetime/receptacle.sdt":
        if (path := measured(name)) is None:
            continue
        whole = bs.read(path, "histograms").values[120:376, 120:376]
        if (available := whole.sum(-1).mean()) < 1.1 * level:
            # Pixels of 3×3 bring plant the photons that it lacks.
            whole = bs.read(path, "histograms").values[:498, :498].reshape(166, 3, 166, 3, -1)
            whole = whole.sum((1, 3), np.uint16)
            available = whole.sum(-1).mean()
        counts = rng.binomial(whole, level / available)
        rest = whole - counts
        photons = rest.sum(-1, float)
        phasor, weights = sums(rest) / np.maximum(photons, 1), photons * (photons > 1)
        noise = (1 - abs(phasor) ** 2) / np.maximum(photons - 1, 1)
        yield path.name, counts, phasor, weights, np.average(noise, weights=weights)


def sums(histograms):
    angles = 2 * np.pi * np.arange(histograms.shape[-1]) / histograms.shape[-1]
    return histograms @ np.cos(angles) + 1j * (histograms @ np.sin(angles))


def medians(counts):
    """phasorpy's median filter, of each size, after each of its repeats."""
    from phasorpy.phasor import phasor_filter_median, phasor_from_signal

    with np.errstate(invalid="ignore"):
        start = phasor_from_signal(counts)
    for size in 3, 5, 7, 11:
        mean, real, imag = start
        for _ in range(5):
            mean, real, imag = phasor_filter_median(mean, real, imag, size=size)
            yield real + 1j * imag


def phasors():
    """Phasor error, in dB under that of the best Gaussian blur and the best median filter"""
    gains = []
    for level in 1, 5, 20:
        for name, counts, truth, weights, noise in phasor_cases(level):
            total, photons = sums(counts), counts.sum(-1, float)

            def error(z, truth=truth, weights=weights, noise=noise):
                # A peer's empty pixels are given the image's mean, which flatters it.
                z = np.where(np.isnan(z), np.nanmean(z), z)
                return np.average(abs(z - truth) ** 2, weights=weights) - noise

            blurs = (
                ndimage.gaussian_filter(total, s) / (ndimage.gaussian_filter(photons, s) + 1e-12)
                for s in np.geomspace(0.5, 16, 26)
            )
            found = bs.lifetime(counts, period=PERIOD)
            peers = [min(map(error, blurs)), min(map(error, medians(counts)))]
            gains.append(decibels(peers, error(found.real + 1j * found.imag)))
            print(f"  {name:30}{level:3} photons {gains[-1][0]:+6.1f} {gains[-1][1]:+6.1f}")
    target("mean gain over the blur", np.mean(gains, 0)[0], at_least=1.5)
    target("mean gain over the median", np.mean(gains, 0)[1], at_least=6)


def lifetimes():
    """Error of the mean lifetime of 64×64 regions at 20 photons a pixel, %: mean ± s.d. of 8"""
    taus = np.array([0.3, 0.5, 1, 2, 3, 5])
    for background in 0, 5:
        mean = np.repeat(20 * decay(taus), 64, 0) + background / BINS
        draws = np.random.default_rng(0).poisson(mean, (8, 64, *mean.shape)).astype(np.uint8)
        found = bs.lifetime(draws, period=PERIOD).lifetime.reshape(8, 64, len(taus), 64)
        errors = 100 * (found[..., 2:-2].mean((1, 3)) / taus - 1)
        print(
            *(
                f"  {t:g} ns {e.mean():+.1f} ± {e.std():.1f}"
                for t, e in zip(taus, errors.T, strict=True)
            )
        )
        target(f"worst, with {background} background photons", abs(errors).max(), at_most=3)


def repeats():
    """Scatter of a bright region's lifetime in ten subsets of real photons, over shot noise"""
    rng = np.random.default_rng(0)
    for name in "lifetime/receptacle.sdt", "pulses/plant.ptu":
        if (path := measured(name)) is None:
            continue
        scan = bs.read(path, "histograms")
        photons = ndimage.gaussian_filter(scan.values.sum(-1, float), 2)
        bright = photons > np.percentile(photons, 95)
        summed, where = scan.values[bright].sum(0), np.nonzero(scan.values)
        delays = (np.arange(len(summed)) - summed.argmax() + 8) % len(summed) / len(summed)
        noise = scan.period * np.sqrt(10 * np.cov(delays, fweights=summed) / summed.sum())
        subsets = np.zeros((10, *scan.values.shape), np.uint8)
        subsets[:, *where] = rng.multinomial(scan.values[where], [0.1] * 10).T
        for kind, most, parts in ("apart", 4, subsets), ("as a stack", 2, [subsets]):
            found = [bs.lifetime(part, period=scan.period, labels=1 * bright) for part in parts]
            means = {
                "region": np.ravel([each.regions.mean for each in found]),
                "map": np.ravel([each.lifetime[..., bright].mean(-1) for each in found]),
            }
            for source, values in means.items():
                title = f"{path.name}, {kind}, {source}: {values.mean():.3f} ns, noise {noise:.4f}"
                target(title, values.std(ddof=1) / noise, at_most=most)


def coverage():
    """How often two errors cover the truth, on 48×48 pixels with nine regions"""
    labels, rng = (
        1 + np.arange(48)[:, None] // 16 * 3 + np.arange(48) // 16,
        np.random.default_rng(0),
    )
    mixtures = {0.5: 0.5, 3: 0.5}, {0.4: 0.8, 2.5: 0.2}, {1: 0.7, 3.5: 0.3}, {1: 0.5, 4: 0.5}
    for kind, samples in ("dyes", [{tau: 1} for tau in (0.3, 1, 3, 5)]), ("mixtures", mixtures):
        scores = []
        for mixture, photons, background in itertools.product(samples, (5, 30, 200), (0, 0.1)):
            truth = sum(tau * share for tau, share in mixture.items())
            mean = sum(share * decay(tau) for tau, share in mixture.items()) + background / BINS
            counts = rng.poisson(photons * mean, (48, 48, BINS))
            found = bs.lifetime(counts, period=PERIOD, labels=labels)
            (low, high), regions = found.regions.interval(0.95), found.regions
            scores.append(
                [
                    np.mean((low < truth) & (truth < high)),
                    np.mean(abs(found.lifetime - truth) < 1.96 * found.error),
                    regions.error.mean() / regions.mean.std(ddof=1),
                    regions.error.mean() / np.sqrt(np.mean((regions.mean - truth) ** 2)),
                ]
            )
        target(f"{kind}, regions", np.mean(scores, 0)[0], at_least=0.9)
        target(f"{kind}, pixels", np.mean(scores, 0)[1], at_least=0.85)
        scatter, actual = np.median(scores, 0)[2:]
        print(f"  {kind}, a region's error over their scatter: {scatter:.1f}")
        print(f"  {kind}, and over their RMS distance from the truth: {actual:.1f}")


def depth_maps():
    """Depth in metres and reflectance: three scenes of Middlebury's, and two made here."""
    maps = {}
    if path := measured("lidar/middlebury.npz"):
        held = np.load(path)
        maps = {n: (held[f"{n}_depth"], held[f"{n}_grey"]) for n in ("art", "books", "dolls")}
    y, x = np.mgrid[:96, :96] / 96
    room = np.minimum(4.5, 1.8 / np.maximum(y, 0.01))
    room[(abs(x - 0.25) < 0.13) & (abs(y - 0.6) < 0.2)] = 2.2
    room[abs(x - 0.7 - 0.1 * y) < 0.025] = 1.7
    ball = np.maximum(0.1 - (x - 0.5) ** 2 - (y - 0.5) ** 2, 0)
    maps["room"] = room, 0.2 + picture("brick", 96)
    maps["ball"] = np.where(ball, 3 - np.sqrt(ball), 3.3 + 0.3 * x), 0.1 + picture("cat", 96)
    return maps


def lidar(distance, grey, signal, background, seed):
    returned = grey / distance**2
    mean = stats.norm.pdf(np.arange(RANGE), distance[..., None] / BIN_WIDTH, PULSE)
    mean *= (signal * returned / returned.mean())[..., None]
    mean += (background / RANGE * grey / grey.mean())[..., None]
    return np.random.default_rng(seed).poisson(mean).astype(np.uint8)


def matched(counts, distance):
    """Depths by a blur and a matched filter, linear or logarithmic, told the scene's range."""
    near, far = int(distance.min() / BIN_WIDTH) - 8, int(distance.max() / BIN_WIDTH) + 9
    pulse = stats.norm.pdf(np.arange(-8, 9), 0, PULSE)
    for shape in pulse, np.log1p(100 * pulse):
        filtered = ndimage.correlate1d(counts[..., near:far].astype(np.float32), shape)
        for sigma in np.geomspace(0.3, 8, 16):
            yield (
                near + ndimage.gaussian_filter(filtered, (sigma, sigma, 0)).argmax(-1)
            ) * BIN_WIDTH


def depths():
    """Depth RMSE in metres, as a mean of 4 draws, and dB under a blur and a matched filter"""
    gains = []
    for name, (distance, grey) in depth_maps().items():
        for level, most in zip(LEVELS, ART_TARGETS, strict=True):
            errors = []
            for seed in range(4):
                counts = lidar(distance, grey, *level, seed)
                found = bs.depth(counts, pulse=PULSE, bin_width=BIN_WIDTH).depth
                estimates = found, *matched(counts, distance)
                errors.append([np.sqrt(np.mean((d - distance) ** 2)) for d in estimates])
            ours, *theirs = np.mean(errors, 0)
            gains.append(decibels(min(theirs) ** 2, ours**2))
            print(f"  {name:6}{level!s:10}{ours:8.4f}{min(theirs):8.4f}{gains[-1]:+6.1f}")
            if name == "art":
                target(f"art {level}", ours, at_most=most)
    target("least gain", np.min(gains), at_least=3)


def daylight():
    """The fraction of depths over 3 bins off, at 5 ambient photons a pulse and 1,000 pulses"""
    art, grey = depth_maps().get("art", depth_maps()["ball"])
    scenes = {
        "two walls": (np.where(np.arange(32) < 16, 60, 190) * np.ones((32, 1)), 1),
        "a scene": (20 + (art - art.min()) / BIN_WIDTH, (grey / grey.mean())[..., None]),
    }
    for (name, (truth, shade)), signal in itertools.product(scenes.items(), (0.05, 0.3)):
        rate = signal * shade * stats.norm.pdf(np.arange(256), truth[..., None], PULSE) + 5 / 256
        first = -np.diff(np.exp(-rate.cumsum(-1)), prepend=1, append=0)
        counts = np.random.default_rng(0).multinomial(1000, first)[..., :-1]
        found = bs.depth(counts, pulse=PULSE, trials=1000).depth
        wrong = 1 - np.mean(abs(found - truth) < 3)
        target(f"{name}, {signal} signal photons a pulse", wrong, at_most=0.02)


def cost():
    """Seconds on one thread, and further memory as a multiple of the histograms'"""
    distance, grey = depth_maps()["ball"]
    tiles = {
        "lifetime, 256 bins of uint16": np.random.default_rng(0).poisson(5 * decay(distance - 2)),
        "depth, 1,024 bins of uint8": lidar(distance, grey, 2, 10, 0),
    }
    for name, tile in tiles.items():
        for side in 192, 576:
            counts = np.tile(tile.astype(name.split()[-1]), (side // 96, side // 96, 1))
            options = {"period": PERIOD} if name.startswith("lifetime") else {"pulse": PULSE}
            function = getattr(bs, name.split(",")[0])
            function(counts[:8, :8], **options)
            start = time.process_time()
            function(counts, workers=1, **options)
            seconds = time.process_time() - start
            tracemalloc.start()
            function(counts, workers=1, **options)
            memory = tracemalloc.get_traced_memory()[1] / counts.nbytes
            tracemalloc.stop()
            print(f"  {name:30}{side}×{side}{seconds:7.2f} s{memory:6.1f}×")


if __name__ == "__main__":
    run(__doc__, phasors, lifetimes, repeats, coverage, depths, daylight, cost)
