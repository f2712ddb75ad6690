"""The default method: several estimates, in the shares that best predict held-out counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pybernstop._checks import Floats
from pybernstop.recovery.methods.finishing import (
    BANDS,
    deconvolved,
    reconciled,
    with_right_flux,
    without_band,
)
from pybernstop.recovery.methods.noisy import NoisySignal
from pybernstop.recovery.methods.patch import PatchFilter
from pybernstop.recovery.methods.penalised import TV, Sparse
from pybernstop.recovery.methods.recipe import Choosing, Following, Images, Recipe, Run
from pybernstop.recovery.methods.reweighted import ReweightedTV
from pybernstop.recovery.methods.validation import Belief, Fold
from pybernstop.recovery.model.convolution import Convolution
from pybernstop.recovery.model.likelihoods import Likelihood
from pybernstop.recovery.model.operators import Operator
from pybernstop.recovery.model.smoothing import blurred, window_width
from pybernstop.recovery.solvers.iteration import Control, Solution

TOL = 1e-3

# Every filter keeps a little of the noise, which small negative shares can take out again.
_BELIEFS = {
    "reweighted-tv": Belief(0.1, 0.4, -0.15),
    "blur": Belief(0.08, 0.3, -0.15),
    "patch-threshold": Belief(0.0, 0.15, -0.3),
    "patch-fine": Belief(0.42, 0.3, -0.15),
    "patch-coarse": Belief(0.43, 0.3, -0.15),
    "counts": Belief(-0.03, 0.012, -0.15),
}
# Counts that only a wide blur makes sense of are also too few to settle the shares.
_SCARCE_BELIEFS = {
    "reweighted-tv": Belief(0.1, 0.15),
    "blur": Belief(0.7, 0.15),
    "patch-threshold": Belief(0.0, 0.03, -0.1),
    "patch-fine": Belief(0.0, 0.05, -0.1),
    "patch-coarse": Belief(0.2, 0.15),
    "counts": Belief(0.0, 0.001, -0.15),
}
_NARROW = 2.5  # counts whose best blur is wider than this many pixels begin to be scarce
_MOST_STEPS = 80


def choose(folds: Sequence[Fold], workers: int) -> Recipe:
    """The settings that best predict what the folds hold out."""
    run = Choosing(folds, workers)
    _steps(run)
    return run.recipe


def follow(recipe: Recipe, data: Likelihood, operator: Operator, control: Control) -> Solution:
    """The image that `recipe` makes of the whole of the data."""
    run = Following(recipe, data, operator, control)
    return Solution(_steps(run)[0], run.iterations, run.residual)


def _steps(run: Run) -> Images:
    operator = run.operator
    operators = [operator] * len(run.data)
    edges = run.fitted("reweighted-tv", ReweightedTV())
    if not operator.averages:  # the counts are no picture, so only a penalty can help
        others = {"tv": run.fitted("tv", TV()), "l1": run.fitted("l1", Sparse())}
        blend = run.blended("image", {"reweighted-tv": edges, **others}, signal=False)
        return run.each(with_right_flux, blend, run.data, operators)

    sharp = run.each(operator.forward, edges)
    noisy = run.each(lambda data, guess: NoisySignal(data, run.threads, guess), run.data, sharp)
    passes = [PatchFilter(signal, run.threads) for signal in noisy]
    signals = {
        "reweighted-tv": sharp,
        "blur": run.tuned("blur", lambda i, width: blurred(noisy[i].values, width), 1.3),
        "patch-threshold": run.each(PatchFilter.thresholded, passes),
    }
    regressed = run.each(PatchFilter.regressed, passes, run.blended("pilot", signals))
    signals["patch-fine"], signals["patch-coarse"] = map(list, zip(*regressed, strict=True))
    detail = min(_NARROW / run.recipe.settings["blur"], 1) ** 2
    if isinstance(operator, Convolution):
        # No negative shares here: deconvolution would amplify them.
        beliefs = _beliefs(dict.fromkeys(signals, Belief(1 / len(signals))), detail)
        beliefs = {part: belief._replace(least=0) for part, belief in beliefs.items()}
        images = _deblurred(run, run.blended("signal", signals, beliefs), edges)
    else:
        signals["counts"] = [signal.values for signal in noisy]
        images = _toned(run, run.blended("image", signals, _beliefs(_BELIEFS, detail)))
    return run.each(reconciled, images, noisy, operators)


def _beliefs(usual: dict[str, Belief], detail: float) -> dict[str, Belief]:
    """The `usual` beliefs where `detail` is 1, and those for scarce counts where it is 0."""
    return {
        part: Belief(*np.average([belief, _SCARCE_BELIEFS[part]], 0, [detail, 1 - detail]))
        for part, belief in usual.items()
    }


def _deblurred(run: Run, clean: Images, edges: Images) -> Images:
    """Deconvolutions of the `clean` signals, blended with reweighted TV's images."""
    operator = run.operator
    # Where noise hides far more than the PSF does, further steps only sharpen the noise.
    psf_width = window_width(operator.noise_gain**-2, operator.shape)
    most = max(_MOST_STEPS * min(2 * psf_width / run.recipe.settings["blur"], 1) ** 2, 2)

    def sharpened(name: str, starts: Sequence[Floats | None]) -> Images:
        def make(index: int, steps: float) -> Floats:
            return deconvolved(clean[index], operator, min(steps, most), starts[index])

        return run.tuned(name, make, min(6.0, most / 2), signal=False)

    images = {
        "reweighted-tv": edges,
        "deconvolved": sharpened("deconvolved", [None] * len(edges)),
        "deconvolved-tv": sharpened("deconvolved-tv", edges),
    }
    # Held-out counts hardly show the finest detail. TV's is to be trusted there as far as the
    # scene has proved to be made of level regions.
    level = run.recipe.blends["signal"]["reweighted-tv"]
    usual = level**2, (1 - level) ** 2, 2 * level * (1 - level)
    beliefs = {name: Belief(share, 0.25) for name, share in zip(images, usual, strict=True)}
    # A PSF that is off centre hardly sees one side of the image, which only TV can fill.
    seen = operator.adjoint(np.ones(operator.shape)) > 0.1
    blends = run.blended("image", images, beliefs, signal=False)
    return [np.where(seen, blend, edge) for blend, edge in zip(blends, edges, strict=True)]


def _toned(run: Run, images: Images) -> Images:
    """Smoothing lets light into dark regions, at little cost in error. This takes it out again."""
    parts, beliefs = {"all": images}, {"all": Belief(1, 10, -1)}
    for band in BANDS:
        parts[f"less band {band}"] = [without_band(image, run.level, band) for image in images]
        beliefs[f"less band {band}"] = Belief(0, 0.15, -0.3)
    return run.blended("tone", parts, beliefs)
