"""The default `reconstruct` through a PSF or an operator, beside Richardson-Lucy and MLEM."""

import time
import warnings

import numpy as np
from denoising_peers import richardson_lucy
from matplotlib.figure import Figure
from report import OUT, decibels, in_parallel, run, target
from scenes import (
    FURTHER,
    STANDARD,
    blurred,
    error_against,
    experiment,
    gaussian,
    measured,
    percent_error,
    plant,
)
from scipy import ndimage, signal, sparse, special

import pybernstop as bs
from pybernstop.model.convolution import Convolution

SCENES = STANDARD + FURTHER
SETTINGS = [(mean, width) for mean in (2, 20, 200) for width in (1, 2)]  # counts a pixel; σ


def _gaussian(width):
    return gaussian(2 * round(3 * width) + 1, width)


def _best_richardson_lucy(counts, psf, error, most=200):
    """The least error of its iterations, and the time to reach it with our own convolution."""
    blur, counts = Convolution(psf, counts.shape, "reflect"), counts.astype(np.float32)
    image, tries, seconds = np.ones_like(counts), [], 0.0
    weights = blur.adjoint(image)
    while len(tries) < most and (len(tries) < 2 or tries[-1] < tries[-2]):
        start = time.process_time()
        image *= blur.adjoint(counts / np.maximum(blur.forward(image), 1e-6)) / weights
        seconds += time.process_time() - start
        tries.append((error(image), seconds))
    return min(tries)


def gain_over_richardson_lucy(name, mean, width):
    psf = _gaussian(width)
    truth, counts = blurred(name, mean, psf, 0)
    error, ours = error_against(truth), bs.reconstruct(counts, psf=psf, workers=1)
    return decibels(_best_richardson_lucy(counts, psf, error)[0], error(ours.image))


def deblurring():
    """Against Richardson-Lucy at its best iteration count, in dB."""
    gains = in_parallel(
        gain_over_richardson_lucy, [(name, *s) for name in SCENES for s in SETTINGS]
    )
    gains = np.reshape(gains, (len(SCENES), -1))
    print(f"  at (mean count, σ) {SETTINGS}")
    for name, row in zip((*SCENES, "mean"), (*gains, gains.mean(axis=0)), strict=True):
        print(f"    {name:12}{row.round(2)}")
    print(f"  without the phantom, the mean is {gains[1:].mean():.2f}")
    target("mean gain, dB", gains.mean(), at_least=2.3)
    target("least gain, dB", gains.min(), at_least=-0.3)


def _experiment_error(number, seed):
    truth, counts, model = experiment(number, seed)
    return percent_error(bs.reconstruct(counts, workers=1, **model).image, truth)


def experiments():
    """Lu and Marcia's Experiments II and III; 5 runs."""
    for number, goal in ("II", 10.0), ("III", 24.1):
        errors = in_parallel(_experiment_error, [(number, seed) for seed in range(5)])
        target(f"Experiment {number}, RMSE %", np.mean(errors), at_most=goal)


def _with_wrong_psf(name, mean, width, factor):
    truth, counts = blurred(name, mean, _gaussian(width), 0)
    with warnings.catch_warnings(action="ignore"):
        result = bs.reconstruct(counts, psf=_gaussian(factor * width), workers=1)
    error = error_against(truth)
    return decibels(error(counts), error(result.image)), bool(result.psf_change)


def wrong_psf():
    """Gain over the counts with a PSF of the wrong width, in dB."""
    for factor in 1, 1.3, 1.6:
        jobs = [(name, *setting, factor) for name in SCENES for setting in SETTINGS]
        gains, changed = np.transpose(in_parallel(_with_wrong_psf, jobs))
        facts = f"mean {gains.mean():.1f}, {sum(gains < 0)} below 0, {changed.sum():.0f} narrowed"
        target(f"×{factor:.2f}, least of {len(jobs)} ({facts})", gains.min(), at_least=0)


def _psf_is_changed(seed):
    rng, side = np.random.default_rng([8, seed]), 96
    stars, width = round(10 ** rng.uniform(1, 3)), rng.uniform(0.8, 2.5)
    truth = np.full((side, side), rng.choice([0, 0.03, 0.2, 1]))
    truth[tuple(rng.integers(side, size=(2, stars)))] += rng.uniform(5, 50, stars) ** rng.uniform(
        1, 2
    )
    optics = {"na": 1.2, "wavelength": 0.5, "pixel_size": 0.095 / width}
    psf = bs.microscope_psf(**optics) if seed % 2 else width
    counts = bs.simulate_counts(
        truth * 10 ** rng.uniform(-0.5, 2.7) / truth.mean(), psf=psf, rng=rng
    )
    with warnings.catch_warnings(action="ignore"):
        return bool(bs.diagnose(counts, psf=psf).psf_change)


def right_psf():
    """300 fields of 10 to 1,000 stars, at 0.3 to 500 counts a pixel, with the right PSF."""
    changed = in_parallel(_psf_is_changed, [(seed,) for seed in range(300)])
    target("PSFs that were changed, %", 100 * np.mean(changed), at_most=1)


def _tissue(shape, seed=0):
    """Fibres among faint bodies, at a mean of 20 counts."""
    rng = np.random.default_rng(seed)
    widths = (2, 4, 4), (2, 4, 4), (4, 8, 8)
    fields = [ndimage.gaussian_filter(rng.standard_normal(shape), width) for width in widths]
    a, b, c = (field / field.std() for field in fields)
    truth = 0.05 + np.exp(-8 * (a**2 + b**2)) + 0.15 * (c > 0.7)
    return 20 * truth / truth.mean()


def volumes():
    """32×128×128 from a larger sample, on one thread: gain over the counts, and time."""
    sample, inside = _tissue((44, 160, 160)), np.s_[6:-6, 16:-16, 16:-16]
    psfs = {"widefield": bs.microscope_psf(na=1.2, wavelength=0.52, pixel_size=0.1, z_step=0.25)}
    if path := measured("detectors/bead.npz"):
        psfs["light-sheet bead"] = bs.psf_from_beads(np.load(path)["bead"])
    for name, psf in psfs.items():
        counts = np.random.default_rng(1).poisson(signal.fftconvolve(sample, psf, "same")[inside])
        error, start = error_against(sample[inside]), time.process_time()
        image = bs.reconstruct(counts, psf=psf, axes=(0, 1, 2), workers=1).image
        ours = error(image), time.process_time() - start
        peer = _best_richardson_lucy(counts, psf, error)
        for method, (own, seconds) in ("the default", ours), ("Richardson-Lucy", peer):
            print(f"  {name:18}{method:18}{decibels(error(counts), own):6.2f} dB{seconds:6.1f} s")


def xray():
    """A fit to one Chandra observation predicts the other: Poisson deviance a pixel."""
    if not measured("xray"):
        return
    data = np.load(measured("xray/chandra.npz"))
    counts, psfs = data["counts"], data["psf"]
    for own, other, goal in (0, 1, 0.622), (1, 0, 0.624):

        def deviance(image, own=own, other=other):
            psf = np.pad(psfs[other] / psfs[other].sum(), [(0, 1), (0, 1)])
            mean = signal.fftconvolve(np.pad(image, 24, "symmetric"), psf, "valid")
            mean = np.maximum(mean, 1e-9) * counts[other].sum() / counts[own].sum()
            return 2 * special.kl_div(counts[other], mean).mean()

        peer = deviance(richardson_lucy(counts[own], psfs[own], deviance, 60))
        ours = deviance(bs.reconstruct(counts[own], psf=psfs[own]).image)
        target(f"observation {own} (Richardson-Lucy {peer:.4f})", ours, at_most=goal)


def _projector(side, angles):
    """Parallel beams; each pixel's light is shared between the two nearest bins."""
    y, x = np.indices((side, side)).reshape(2, -1) - (side - 1) / 2
    bins, theta = round(1.45 * side), np.pi / angles * np.arange(angles)[:, None]
    places = x * np.cos(theta) + y * np.sin(theta) + (bins - 1) / 2
    rows = (np.floor(places) + bins * np.arange(angles)[:, None]).astype(int).ravel()
    columns, shares = np.tile(np.arange(side**2), 2 * angles), (places % 1).ravel()
    entries = np.r_[1 - shares, shares], (np.r_[rows, rows + 1], columns)
    return sparse.csr_array(entries, (bins * angles, side**2))


def _blobs(seed, side=64):
    rng, (y, x) = np.random.default_rng(seed), np.indices((side, side))
    blobs = zip(
        *rng.uniform(14, 50, (2, 8)), rng.uniform(2, 7, 8), rng.uniform(0.3, 1, 8), strict=True
    )
    return sum(h * np.exp(-((y - a) ** 2 + (x - b) ** 2) / (2 * w**2)) for a, b, w, h in blobs)


def _against_mlem(seed):
    matrix, truth = _projector(64, 60), bs.shepp_logan(64) if seed is None else _blobs(seed)
    truth = truth * 3e5 / (matrix @ truth.ravel()).sum()
    counts = np.random.default_rng(seed or 0).poisson(matrix @ truth.ravel())
    image, seen, errors = np.ones(truth.size), matrix.sum(axis=0), []
    for step in range(1, 201):
        image *= matrix.T @ (counts / np.maximum(matrix @ image, 1e-12)) / seen
        for width in np.arange(0, 2.6, 0.2) if step % 5 == 0 else ():
            errors += [percent_error(ndimage.gaussian_filter(image.reshape(64, 64), width), truth)]
    ours = bs.reconstruct(counts, operator=matrix, shape=truth.shape, workers=1).image
    return percent_error(ours, truth), min(errors)


def tomography():
    """64×64, 60 angles, 3e5 counts: RMSE over that of MLEM at its best count and blur."""
    seeds = 0, 1, 2, None
    results = in_parallel(_against_mlem, [(seed,) for seed in seeds])
    for seed, (ours, peer) in zip(seeds, results, strict=True):
        name, goal = ("phantom", 1) if seed is None else (f"blobs {seed}", 1.1)
        target(f"{name}: {ours:.1f}% against {peer:.1f}%", ours / peer, at_most=goal)


def picture():
    """For the eye, saved as deconvolution.png: blocks and dark rings would show here."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((128, 128)), 6)
    smooth = 10 * np.exp(0.6 * field / field.std())
    smooth[[30, 70, 100], [90, 40, 100]] += 1500
    cases = {"smooth, with stars": (bs.simulate_counts(smooth, psf=2, rng=0), None, 2)}
    if measured("pulses") and measured("xray"):
        data, case = np.load(measured("xray/chandra.npz")), plant(100)
        cases["plant"] = case.counts[20:200, 300:480], case.trials, 0.8
        cases["Chandra"] = data["counts"][0], None, data["psf"][0]
    figure = Figure(figsize=(4.5 * len(cases), 9), layout="constrained")
    columns = figure.subplots(2, len(cases), squeeze=False).T
    for column, (name, (counts, trials, psf)) in zip(columns, cases.items(), strict=True):
        result = bs.reconstruct(counts, trials, psf=psf)
        top = np.quantile(result.image, 0.998)
        for ax, image in zip(column, (counts / (trials or 1), result.image), strict=True):
            ax.imshow(np.sqrt(image), "gray", vmin=0, vmax=np.sqrt(top))
            ax.set(xticks=[], yticks=[])
        column[0].set_title(name)
        column[1].set_xlabel(str(result), fontsize=7)
    figure.savefig(OUT / "deconvolution.png", dpi=100)


if __name__ == "__main__":
    run(__doc__, deblurring, experiments, wrong_psf, right_psf, volumes, xray, tomography, picture)
