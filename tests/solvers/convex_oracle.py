"""The problems of `reconstruct`, written out again for CVXPY with dense matrices."""

import cvxpy as cp
import numpy as np
import pywt
from scipy import ndimage


def matrix_of(function, shape):
    """The dense matrix of a linear function of images."""
    units = np.eye(int(np.prod(shape))).reshape(-1, *shape)
    return np.column_stack([np.ravel(function(unit)) for unit in units])


def blur_matrix(psf, shape, boundary):
    mode = {"zero": "constant", "reflect": "reflect"}[boundary]
    return matrix_of(lambda x: ndimage.convolve(x, psf / psf.sum(), mode=mode), shape)


def penalty_matrix(method, shape, wavelet="haar"):
    """K, for the penalty ‖K x‖₁."""
    if method == "l1":
        return np.eye(int(np.prod(shape)))
    if method == "wavelet":
        return matrix_of(
            lambda x: pywt.ravel_coeffs(pywt.wavedecn(x, wavelet, "periodization"))[0], shape
        )
    return np.vstack(
        [matrix_of(lambda x, a=a: np.diff(x, axis=a), shape) for a in range(len(shape))]
    )


def negative_log_likelihood(signal, counts, trials=None, exposure=1.0, background=0.0, seen=True):
    seen = np.broadcast_to(seen, counts.shape).ravel()

    def flat(values):
        return np.broadcast_to(values, counts.shape).ravel()[seen]

    def attraction(numbers, means):
        some = np.flatnonzero(numbers)
        return numbers[some] @ cp.log(means[some]) if some.size else 0

    signal, hits, noise = signal[np.flatnonzero(seen)], flat(counts), flat(background)
    if trials is None:
        mean = cp.multiply(flat(exposure), signal) + noise
        return cp.sum(mean) - attraction(hits, mean)
    chance = noise + cp.multiply(1 - noise, signal)
    return -attraction(hits, chance) - attraction(flat(trials) - hits, 1 - chance)


def minimum_and_value(objective, image, constraints=lambda x: []):
    """The least value of ``objective(x)``, and its value at `image`."""
    x = cp.Variable(image.size)
    expression = objective(x)
    least = cp.Problem(cp.Minimize(expression), constraints(x)).solve(cp.CLARABEL)
    x.value = image.ravel()
    return least, float(expression.value)
