"""What `Scan` gains over fixed dwell, how well it checks itself, and how well `plan` forecasts."""

import time
import tracemalloc
import warnings

import numpy as np
from report import decibels, in_parallel, run, target
from scenes import NATURAL, error_against, measured, plant_pulses, scene
from scipy import ndimage
from scipy.special import exprel

import pybernstop as bs

_RADIUS = np.hypot(*(np.indices((96, 96)) - 47.5))
LEVEL = {  # scenes of level regions
    "flat": np.full((128, 128), 0.03),
    "disc": 0.002 + 0.05 * (_RADIUS < 28),
    "discs": 0.005
    + sum(
        level * (np.roll(_RADIUS, shift, (0, 1)) < radius)
        for level, shift, radius in (
            (0.09, (-22, -20), 12),
            (0.03, (20, -15), 17),
            (0.05, (3, 26), 9),
        )
    ),
}
UNSEEN = "colorwheel", "microaneurysms", "checkerboard"  # no constant was chosen on these
PULSES = 100  # that the plant's record has for a pixel


class Simulated:
    """An instrument that looks at a known scene. A seed fixes the outcome of every pulse."""

    max_trials = None

    def __init__(self, name, seed, size=None):
        self.truth = LEVEL[name] if name in LEVEL else scene(name, size)
        self.shape, self.error = self.truth.shape, error_against(self.truth)
        self.brightness = self.truth.mean()
        self.rng = np.random.default_rng(seed)
        self.arrivals = [np.zeros(self.shape, int)]  # the pulse of each pixel's n-th detection

    def measure(self, before, extra):
        while (self.arrivals[-1] <= before + extra).any():
            self.arrivals.append(self.arrivals[-1] + self.rng.geometric(self.truth))
        return sum((before < pulse) & (pulse <= before + extra) for pulse in self.arrivals)

    def follow(self, rule):
        return bs.simulate(rule, self.truth, rng=self.rng)


class Recorded:
    """An instrument that plays back the plant's even pulses."""

    max_trials = PULSES

    def __init__(self, shuffled=False):
        self.pulses, self.error = plant_pulses()
        if shuffled:  # which hides the plant's drift
            self.pulses = np.random.default_rng(0).permutation(self.pulses)
        self.shape, self.brightness = self.pulses.shape[1:], self.pulses.mean()
        self.totals = np.insert(self.pulses.cumsum(axis=0, dtype=np.uint8), 0, 0, axis=0)

    def measure(self, before, extra):
        ends = np.take_along_axis(self.totals, np.array([before, before + extra]), axis=0)
        return ends[1] - ends[0]

    def follow(self, rule):
        return bs.replay(rule, self.pulses, rng=0)


def _instrument(name, seed):
    return Recorded() if name == "plant" else Simulated(name, seed)


def _run(instrument, budget, **options):
    scan = bs.Scan(instrument.shape, budget, max_trials=instrument.max_trials, workers=1, **options)
    made = np.zeros(instrument.shape, int)
    while (extra := scan.ask()) is not None:
        scan.tell(instrument.measure(made, extra), extra)
        made += extra
    return scan


def _scanned(instrument, dwell, options=None):
    """The counts and trials of a Scan that costs as much as fixed `dwell` does."""
    cost = (options or {}).get("detection_cost", 0)
    scan = _run(instrument, dwell * (1 + cost * instrument.brightness), **options or {})
    return scan.counts, scan.trials


def _error(name, dwell, seed, options):
    """Of a Scan with these `options`, or of fixed dwell if they are None."""
    instrument = _instrument(name, seed)
    even = np.full(instrument.shape, dwell)
    fixed = options is None
    scan = (
        (instrument.measure(0 * even, even), even)
        if fixed
        else _scanned(instrument, dwell, options)
    )
    return instrument.error(bs.reconstruct(*scan, workers=1).image)


def _mean_error(name, dwell, runs, options):
    return np.mean(in_parallel(_error, [(name, dwell, seed, options) for seed in range(runs)]))


def _gain(name, dwell, runs, **options):
    return decibels(*(_mean_error(name, dwell, runs, each) for each in (None, options)))


def phantom():
    """Scan on the phantom, as the mean of 20 runs."""
    for budget, goal in ((58, 5e-6), (196, 1.5e-6)):
        target(f"MSE at {budget}", _mean_error("phantom", budget, 20, {}), at_most=goal)


def plant():
    """Real pulses: the plant at 24 a pixel."""
    if not measured("pulses"):
        return
    target("MSE of Scan", _error("plant", 24, 0, {}), at_most=7.5e-5)


def score_additions(name, dwell, seed):
    instrument = _instrument(name, seed)
    pilot = instrument.follow(bs.Rule.fixed(PULSES))
    sample = bs.reconstruct(*pilot, workers=1).image  # on which the rule is to spend the budget
    rule = bs.design(bs.fit_prior(*pilot), dwell, scene=sample, max_trials=instrument.max_trials)
    fixed, stopped = (instrument.follow(each) for each in (bs.Rule.fixed(dwell), rule))
    steps = (fixed, "tv"), (stopped, "tv"), (stopped, "auto"), (_scanned(instrument, dwell), "auto")
    images = (bs.reconstruct(*scan, method=method, workers=1).image for scan, method in steps)
    return [*map(instrument.error, images), stopped[1].mean() / dwell]


def additions():
    """dB over fixed dwell with TV: a per-pixel rule, then the learned prior, then a Scan."""
    groups = {"phantom": (["phantom"], 58, 6), "natural scenes": (NATURAL, 58, 2)}
    groups |= {"plant": (["plant"], 24, 1)} if measured("pulses") else {}
    for label, (names, dwell, runs) in groups.items():
        rows = np.array(
            in_parallel(score_additions, [(n, dwell, s) for n in names for s in range(runs)])
        )
        gains, spent = decibels(rows[:, :1], rows[:, 1:4]).mean(axis=0), rows[:, 4].mean()
        print(f"  {label} at {dwell}: {gains.round(2)}; the rule spent {spent:.1%} of the budget")


def scenes():
    """Scan against fixed dwell in dB, at 58 and 196 trials, as the mean of 6 runs."""
    gains = {}
    for name in (*NATURAL, "flat"):
        gains[name] = np.array([_gain(name, dwell, 6) for dwell in (58, 196)])
        print(f"  {name:12}{gains[name].round(2)}", flush=True)
    target("mean over the natural scenes", np.mean([gains[n] for n in NATURAL]), at_least=0.7)
    target("least", np.min(list(gains.values())), at_least=-0.2)


def instruments():
    """Gains in dB at equal cost under the limits of instruments: at 58 trials, and plant at 24."""
    limits = [{}, {"burst": 8}, *({"block": b} for b in ((1, 16), (1, 500), (4, 4), (8, 8)))]
    limits += [{"detection_cost": 30}, {"detection_cost": 10_000}]  # the last: equal photons
    for options in limits:
        gains = [_gain(name, 58, 3, **options) for name in NATURAL]
        line = f"  {options!s:28}natural {np.mean(gains):+.2f}, least {min(gains):+.2f}"
        line += f"; phantom {_gain('phantom', 58, 6, **options):+.2f}"
        line += f"; plant {_gain('plant', 24, 1, **options):+.2f}" if measured("pulses") else ""
        print(line, flush=True)
    for name in "camera", "phantom":
        instrument = Simulated(name, 0)
        dose = _scanned(instrument, 58)[0].mean() / (58 * instrument.brightness)
        print(f"  {name}: at equal pulses, {dose:.2f} times the photons of fixed dwell")


def _to_target(name, goal, seed):
    """The true error over the target, and the pulses of fixed dwell for it over the scan's."""
    instrument = (
        Recorded(name == "shuffled") if name in ("plant", "shuffled") else Simulated(name, seed)
    )
    # The plant's reference is a mean over its drift, so the image is not moved to the first pass.
    scan = _run(
        instrument, instrument.max_trials or 10**5, target=goal, follow=name != "plant", rng=seed
    )
    image = scan.result().image
    error, dwells = instrument.error(image), np.rint(scan.spent * np.array([1, 2])).astype(int)
    dwells = np.minimum(dwells, instrument.max_trials or dwells)
    fixed = (instrument.follow(bs.Rule.fixed(dwell)) for dwell in dwells)
    errors = [instrument.error(bs.reconstruct(*data, workers=1).image) for data in fixed]
    needed = np.exp(np.polyval(np.polyfit(np.log(errors), np.log(dwells), 1), np.log(error)))
    power = (
        np.mean(instrument.truth**2) if hasattr(instrument, "truth") else np.mean(image**2) + error
    )
    return np.sqrt(error / power) / goal, needed / scan.spent


def targets():
    """Scans to a target: the true error over it, and fixed dwell's pulses over the scan's."""
    for label, names in ("natural", NATURAL), ("unseen", UNSEEN), ("phantom", ["phantom"]):
        jobs = [(name, goal, seed) for name in names for goal in (0.12, 0.07) for seed in (1, 2)]
        errors, pulses = np.transpose(in_parallel(_to_target, jobs))
        spread = np.percentile(errors, [10, 50, 90]).round(2)
        print(f"  {label}: percentiles {spread}; fixed dwell needs {np.median(pulses):.2f}")
        target("share under 1.25 times the target", np.mean(errors < 1.25), at_least=0.9)
    for name in ("plant", "shuffled") if measured("pulses") else ():
        for goal in 0.22, 0.17:
            error, pulses = _to_target(name, goal, 0)
            label = f"{name} to {goal}: {error:.2f}; fixed dwell needs {pulses:.2f}"
            target(label, abs(error - 1), at_most=0.15)


def _forecast_target(name, goal):
    instrument = Simulated(name, 0)
    forecast = bs.plan(*instrument.follow(bs.Rule.fixed(60)), target=goal, block=(1, 2), workers=1)
    scan = _run(Simulated(name, 1), 10**5, target=goal, block=(1, 2))
    return forecast.needed["scan"] / scan.spent


def budgets():
    """The budget that plan forecasts for a target from 60 pulses, over that then spent."""
    ratios = in_parallel(_forecast_target, [(name, 0.08) for name in NATURAL])
    print(f"  least, median and most: {np.percentile(ratios, [0, 50, 100]).round(2)}")


def _spots(seed):
    rng, points = np.random.default_rng(seed), np.zeros((128, 128))
    points[tuple(rng.integers(8, 120, (2, 40)))] = rng.uniform(1, 2.5, 40)
    return 0.001 + ndimage.gaussian_filter(points, 1.5)


def _changing(name, seed, loss, drift, follow, budget=200):
    """The gain of a Scan over fixed dwell on a still sample, and whether the scan warned.

    Over the budget the sample moves by `drift`, and a pixel of mean dwell dims by exp(−`loss`).
    """
    truth, rng = _spots(seed) if name == "spots" else scene(name), np.random.default_rng([seed, 1])
    fixed = bs.reconstruct(rng.binomial(budget, truth), budget, workers=1).image
    scan, dose = bs.Scan(truth.shape, budget, follow=follow, workers=1), np.zeros(truth.shape)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        while (extra := scan.ask()) is not None:
            elapsed = (scan.spent + (extra.mean() - scan.min_trials) / 2) / budget
            shift = np.multiply(drift, elapsed)  # that in the middle of the pass
            left = ndimage.shift(truth * np.exp(-loss * dose / budget), shift, mode="nearest")
            scan.tell(rng.binomial(extra, left.clip(0) * exprel(-loss * extra / budget)), extra)
            dose += ndimage.shift(1.0 * extra, -shift, order=1, mode="nearest")
    return decibels(*map(error_against(truth), (fixed, scan.result().image))), bool(said)


def changes():
    """Gains in dB over fixed dwell on a still sample, at 200 trials: not followed, and followed."""
    groups = {"natural": [(n, 0) for n in NATURAL], "spots": [("spots", s) for s in range(6)]}
    for loss, drift in (0, (0, 0)), (0.1, (0, 0)), (0, (1.5, 4)), (0.1, (1.5, 4)):
        for label, cases in groups.items():
            jobs = [(*case, loss, drift, follow) for follow in (False, True) for case in cases]
            gains = np.array(in_parallel(_changing, jobs))[:, 0].reshape(2, -1).mean(axis=1)
            print(f"  loss {loss}, drift {drift}, {label}: {gains.round(2)}", flush=True)


def still():
    """False alarms on still samples, and what they cost."""
    names = *NATURAL, *UNSEEN, "phantom", "spots"
    cases = [(name, seed, budget) for name in names for seed in range(6) for budget in (58, 200)]
    gains, warned = np.transpose(
        in_parallel(_changing, [(n, s, 0, (0, 0), True, b) for n, s, b in cases])
    )
    # A scan that does not warn is the same as one without the checks.
    lost = [
        _changing(name, seed, 0, (0, 0), False, budget)[0] - gain
        for (name, seed, budget), gain, alarm in zip(cases, gains, warned, strict=True)
        if alarm
    ]
    target(f"share of {len(cases)} scans that warn", warned.mean(), at_most=0.01)
    target("mean cost of the checks in dB", sum(lost) / len(cases), at_most=0.05)


def memory():
    """The peak memory of a whole 2048×2048 scan, with the scene, the plans and the counts."""
    tracemalloc.start()
    truth, rng = scene("phantom", 2048), np.random.default_rng(0)
    tracemalloc.reset_peak()
    scan = bs.Scan(truth.shape, 100, workers=1)
    while (extra := scan.ask()) is not None:
        scan.tell(rng.binomial(extra, truth), extra)
    target("GB", tracemalloc.get_traced_memory()[1] / 1e9, at_most=0.6)
    tracemalloc.stop()


def cost():
    """The time of all the planning of a 512×512 scan, against one default reconstruct of it."""

    def times(block):
        truth, rng, acquiring = scene("camera", 512), np.random.default_rng(0), 0
        start, scan = time.process_time(), bs.Scan(truth.shape, 100, block=block, workers=1)
        while (extra := scan.ask()) is not None:
            before = time.process_time()
            counts = rng.binomial(extra, truth)
            acquiring += time.process_time() - before
            scan.tell(counts, extra)
        middle = time.process_time()
        bs.reconstruct(scan.counts, scan.trials, workers=1)
        return middle - start - acquiring, time.process_time() - middle

    for block, goal in (1, 6), (4, 0.6):  # half as much again as planning without the checks
        planning, reconstructing = np.min([times(block) for _ in range(4)], axis=0)
        target(f"block={block}: {planning:.2f} s", planning / reconstructing, at_most=goal)


def _forecast_and_outcome(name, budget):
    instrument, runs = _instrument(name, 0), {"plant": 1, "flat": 300}.get(name, 32)
    limit = instrument.max_trials or 30 * budget
    pilot = instrument.follow(bs.Rule.fixed(budget))
    forecast = bs.plan(*pilot, max_trials=limit, workers=1)

    def spending(make, low, high):
        """The rule ``make(x)`` that really spends the budget, by bisection on x."""
        for _ in range(12):
            middle = (low + high) / 2
            spent = instrument.follow(make(middle))[1].mean()
            low, high = (middle, high) if spent < budget else (low, middle)
        return make(high)

    prior, count = bs.fit_prior(*pilot), forecast.detections
    rules = {
        "fixed": bs.Rule.fixed(budget),
        "until_detections": spending(
            lambda x: bs.Rule.until_detections(count, max_trials=round(x)), budget, limit
        ),
        "optimal": spending(
            lambda x: bs.design(prior, x, max_trials=limit), budget / 2, 2 * budget
        ),
    }
    errors = {}
    for strategy in forecast.gains:
        rule = rules.get(strategy)
        scans = (
            instrument.follow(rule) if rule else _scanned(_instrument(name, seed), budget)
            for seed in range(runs)
        )
        errors[strategy] = np.mean(
            [instrument.error(bs.reconstruct(*s, workers=1).image) for s in scans]
        )
    return {s: (gain, decibels(errors["fixed"], errors[s])) for s, gain in forecast.gains.items()}


def forecasts():
    """The gains that plan forecasts from one pilot, against those then measured, in dB."""
    jobs = [("phantom", 58), ("phantom", 196), ("camera", 58), ("camera", 196)]
    jobs += [(name, 100) for name in LEVEL]
    jobs = [("plant", 24)] * bool(measured("pulses")) + jobs
    for job, gains in zip(jobs, in_parallel(_forecast_and_outcome, jobs), strict=True):
        for strategy, (forecast, outcome) in list(gains.items())[1:]:
            label = f"{job}, {strategy}: {forecast:.2f} against {outcome:.2f}"
            target(label, abs(forecast - outcome), at_most=1)


if __name__ == "__main__":
    checks = targets, budgets, changes, still
    run(__doc__, phantom, plant, additions, scenes, instruments, *checks, cost, memory, forecasts)
