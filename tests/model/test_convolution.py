import functools

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal

from pybernstop.model.convolution import BOUNDARIES, Convolution
from pybernstop.model.smoothing import box_mean
from pybernstop.solvers.wavelets import WaveletBasis

SHAPES = st.integers(1, 3).flatmap(
    lambda n: st.tuples(st.tuples(*[st.integers(1, 13)] * n), st.tuples(*[st.integers(1, 7)] * n))
)


@pytest.mark.parametrize("algorithm", ["direct", "separable", "fft"])
@pytest.mark.parametrize("boundary", BOUNDARIES)
@given(shapes=SHAPES, mirrors=st.sets(st.integers(0, 2)), zeros=st.integers(0, 2))
def test_every_algorithm_is_true_convolution_with_an_exact_adjoint(
    algorithm, boundary, shapes, mirrors, zeros
):
    (shape, sides), rng = shapes, np.random.default_rng(0)
    psf = functools.reduce(np.multiply.outer, map(rng.random, sides))
    psf = psf if algorithm == "separable" else psf * rng.random(sides)
    for axis in mirrors & set(range(psf.ndim)):
        psf = psf + np.flip(psf, axis)
    psf = np.pad(psf / psf.sum(), zeros)
    blur, (x, y) = Convolution(psf, shape, boundary, algorithm), rng.random((2, *shape))
    mode = "constant" if boundary == "zero" else "symmetric"
    padded = np.pad(x, [((side - 1) // 2, side // 2) for side in psf.shape], mode)
    expected = signal.convolve(padded, psf, "valid", "direct")
    np.testing.assert_allclose(blur.forward(x), expected, atol=1e-13)
    np.testing.assert_allclose(blur.forward(x.astype(np.float32)), expected, atol=1e-5)
    assert np.vdot(blur.forward(x), y) == pytest.approx(np.vdot(x, blur.adjoint(y)), 1e-12)


def test_a_psf_that_is_far_longer_than_the_signal_is_folded_into_it():
    x, psf = np.array([1.0, 5, 2]), np.random.default_rng(0).random(20)
    for kernel in psf, np.r_[psf, 1, psf[::-1]]:
        padded = np.pad(x, ((kernel.size - 1) // 2, kernel.size // 2), "symmetric")
        blurred = Convolution(kernel, x.shape, "reflect", "fft").forward(x)
        np.testing.assert_allclose(blurred, np.convolve(padded, kernel, "valid"))


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_psf_with_equal_lines_gives_true_convolution(boundary):
    ball = 1.0 * (np.linalg.norm(np.mgrid[-2:3, -3:4, -3:4], axis=0) < 2.5)
    x = np.random.default_rng(0).random((6, 9, 70))
    expected = ndimage.convolve(x, ball, mode="constant" if boundary == "zero" else "reflect")
    blur = Convolution(ball / ball.sum(), x.shape, boundary, "direct")
    np.testing.assert_allclose(blur.forward(x), expected / ball.sum(), atol=1e-13)


@given(SHAPES, st.sampled_from([3, 5, 15]))
def test_a_box_mean_is_scipys(shapes, width):
    x = np.random.default_rng(0).random(shapes[0])
    np.testing.assert_allclose(box_mean(x, width), ndimage.uniform_filter(x, width), atol=1e-13)


def test_the_cheapest_algorithm_is_chosen():
    rough = np.random.default_rng(0).random((40, 40))
    psfs = {"direct": rough[:3, :3], "separable": np.ones((9, 9)), "fft": rough}
    for algorithm, psf in psfs.items():
        assert Convolution(psf / psf.sum(), (64, 64), "zero").algorithm == algorithm


@pytest.mark.parametrize("name", ["haar", "db4", "sym5"])
@pytest.mark.parametrize("shape", [(1, 1), (7,), (17, 19), (64, 33), (9, 10, 11)])
def test_wavelet_bases_are_orthonormal_at_any_size(name, shape):
    basis = WaveletBasis(name, shape)
    x, y = np.random.default_rng(0).standard_normal((2, np.prod(basis.shape)))
    np.testing.assert_allclose(basis.synthesise(basis.analyse(x)), x, atol=1e-10)
    assert basis.analyse(x) @ y == pytest.approx(x @ basis.synthesise(y), abs=1e-10)


@pytest.mark.parametrize("shape", [(256,), (64, 128), (448, 640), (64, 56, 72)])
def test_the_wavelet_transform_is_pywavelets_own(shape):
    x, basis = np.random.default_rng(0).standard_normal(shape), WaveletBasis("db4", shape)
    expected = pywt.coeffs_to_array(pywt.wavedecn(x, "db4", "periodization"))[0]
    np.testing.assert_allclose(basis.analyse(x), expected.ravel(), atol=1e-13)
    assert np.array_equal(basis.analyse(x, workers=2), basis.analyse(x))
