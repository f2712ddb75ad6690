"""The shares in which several estimates together do best on the folds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pybernstop._checks import Floats
from pybernstop.methods.selection.folds import Fold

_NEGLIGIBLE = 0.03  # a smaller share gains under 0.02 dB, which is not worth its estimate's time


def best_shares(
    images: Sequence[Sequence[Floats]], folds: Sequence[Fold], least: float = 0
) -> Floats:
    """Shares of at `least` so much that sum to 1, given ``images[candidate][fold]``.

    Residuals are affine in the image, so they blend as it does. Over the change d from equal
    shares, the loss is dᵀGd + 2·slopeᵀd. Adding noise·d² for a standard normal prior keeps the
    shares near equal where the held-out counts are too few to tell the candidates apart.
    """
    from scipy.optimize import nnls

    count = len(images)
    equal = np.full(count, 1 / count)
    gram, slope, noise = np.zeros((count, count)), np.zeros(count), np.zeros(count)
    for fold, *candidates in zip(folds, *images, strict=True):
        rows = np.reshape([fold.residual(image) for image in candidates], (count, -1))
        common = rows.mean(axis=0)  # mostly the noise of the held-out counts
        rows -= common
        gram += np.einsum("ik,jk", rows, rows)
        slope += np.einsum("ik,k", rows, common)
        noise += np.einsum("ik,ik,k->i", rows, rows, common**2)
    scale = np.trace(gram)
    if scale == 0:
        return equal
    curvature = (gram + np.diag(noise / np.maximum(np.diag(gram), 1e-12 * scale))) / scale
    root = np.linalg.cholesky(curvature + curvature.max() * (1e-9 * np.eye(count) + 1e3))  # Σd = 0
    target = root.T @ (equal - least) - np.linalg.solve(root, slope / scale)
    shares = least + nnls(root.T, target, maxiter=100 * count)[0]
    shares[np.abs(shares) < _NEGLIGIBLE] = 0
    return np.asarray(shares / shares.sum())
