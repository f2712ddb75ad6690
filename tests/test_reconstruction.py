"""Awkward input at the front door."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stopping.interrupts import ctrl_c

import pybernstop as bs

METHODS = ["auto", "tv", "log-tv", "reweighted-tv", "wavelet", "l1", "patch"]
WITH_PSF = ["auto", "tv", "reweighted-tv", "wavelet", "l1"]
PSF = np.outer([1, 2, 1], [1, 2, 1])
COUNTS = np.random.default_rng(0).poisson(1 + 20 * bs.shepp_logan(24)[:, :21])


def image(*data, **options):
    return bs.reconstruct(*data, **options).image


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4", ">u2", ">f8", list])
def test_every_dtype_gives_one_answer(dtype):
    counts = np.random.default_rng(0).poisson(40, (16, 16))
    result = image(counts.tolist() if dtype is list else counts.astype(dtype))
    np.testing.assert_array_equal(result, image(counts))
    assert result.mean() == pytest.approx(40, 0.05)


def test_one_pulse_may_be_given_as_bool():
    frame = np.random.default_rng(0).random((20, 20)) < 0.3
    np.testing.assert_array_equal(image(frame, 1), image(frame.astype(int), 1))


@pytest.mark.parametrize("method", METHODS)
def test_memory_layout_does_not_matter_and_inputs_are_not_changed(method, tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS)
    mapped = np.load(tmp_path / "counts.npy", mmap_mode="r")
    for view in (mapped, COUNTS.T, COUNTS[::-1, ::2], np.broadcast_to(COUNTS[12], (9, 21))):
        copy, trials = np.array(view, order="C"), np.broadcast_to(50, view.shape)
        np.testing.assert_array_equal(
            image(view, trials, method=method), image(copy, 50, method=method)
        )
        np.testing.assert_array_equal(view, copy)


@pytest.mark.parametrize(
    ("method", "psf"), [(m, None) for m in METHODS] + [(m, PSF) for m in WITH_PSF]
)
def test_no_counts_one_count_and_all_counts_stay_in_range(method, psf):
    none = np.zeros((32, 32), int)
    one = none.copy()
    one[9, 20] = 1
    for counts, trials in (
        (none, 5),
        (none, None),
        (none, 0),
        (one, 5),
        (one, None),
        (none + 5, 5),
    ):
        result = image(counts, trials, method=method, psf=psf)
        assert 0 <= result.min() <= result.max() <= (np.inf if trials is None else 1)
        assert result.any() <= counts.any()
    assert result.min() > 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 7), (2, 2), (7, 1), (17, 19), (129, 255)])
def test_every_shape_comes_back(method, shape):
    counts = np.random.default_rng(0).poisson(200, shape)
    result = image(counts, method=method, tol=1e-2)
    assert result.shape == shape
    assert result.mean() == pytest.approx(counts.mean(), 0.1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("trials", [np.uint16(43_636), 2**31])
def test_many_trials_do_not_overflow(method, trials):
    truth = 0.3 + 0.6 * bs.shepp_logan(24)
    counts = np.random.default_rng(0).binomial(trials, truth).astype(np.asarray(trials).dtype)
    result = image(counts, np.full(truth.shape, trials), method=method)
    np.testing.assert_allclose(result, truth, atol=6 / np.sqrt(float(trials)))


@pytest.mark.parametrize("method", METHODS)
def test_ignored_pixels_carry_no_weight_however_they_are_marked(method):
    hole = np.zeros(COUNTS.shape, bool)
    hole[10:13, 9:12] = True
    spoilt = np.where(hole, np.nan, COUNTS)
    expected = image(COUNTS * ~hole, 50 * ~hole, method=method)
    np.testing.assert_array_equal(image(spoilt, 50, mask=hole, method=method), expected)
    np.testing.assert_array_equal(image(np.ma.masked_invalid(spoilt), 50, method=method), expected)
    if method != "l1":  # which joins no pixel to its neighbours
        assert 0.02 < expected[hole].mean() < 0.2


@pytest.mark.parametrize("method", ["auto", "tv", "patch"])
def test_a_stack_is_its_separate_frames(method):
    frames = np.stack([COUNTS, 0 * COUNTS, COUNTS[::-1]], axis=1)
    result = bs.reconstruct(frames, method=method, axes=(0, 2))
    for index in range(3):
        alone = bs.reconstruct(frames[:, index], method=method)
        np.testing.assert_array_equal(result.image[:, index], alone.image)
        assert (result.weight[index], result.method[index]) == (alone.weight, alone.method)


@pytest.mark.parametrize("method", ["auto", "tv", "reweighted-tv"])
@pytest.mark.parametrize(
    "psf", [PSF, np.arange(1, 13).reshape(3, 4)[:, [0, 1, 3, 2]][[0, 2, 1]], np.ones((41, 41))]
)
def test_a_flat_image_stays_flat_under_any_psf(method, psf):
    np.testing.assert_allclose(image(np.full((17, 19), 40), psf=psf, method=method), 40, rtol=0.01)


@pytest.mark.parametrize("method", ["auto", "tv"])
@pytest.mark.parametrize("place", [(8, 11), (1, 17)])
def test_an_even_asymmetric_psf_neither_shifts_nor_wraps(method, place):
    psf, truth = (
        np.array([[0, 1, 0, 0], [1, 3, 2, 0], [0, 2, 6, 1], [0, 0, 1, 0]]),
        np.zeros((17, 19)),
    )
    truth[place] = 5000
    result = image(bs.simulate_counts(truth, psf=psf, rng=0), psf=psf, method=method)
    assert result.min() >= 0
    assert result[place] > 0.9 * result.sum()


def test_a_psf_that_peaks_in_a_corner_is_warned_of():
    with pytest.warns(UserWarning, match="fftshift"):
        image(COUNTS, psf=np.fft.ifftshift(PSF), method="tv", weight=1)


@pytest.mark.parametrize("method", ["tv", "reweighted-tv", "wavelet"])
def test_reaching_max_iter_is_reported(method):
    with pytest.warns(bs.ConvergenceWarning, match="raise max_iter"):
        assert not bs.reconstruct(COUNTS, method=method, max_iter=2).converged


def test_the_callback_sees_the_solve_progress():
    seen = []
    result = bs.reconstruct(
        COUNTS, method="tv", weight=1, tol=1e-7, callback=seen.append, progress=True
    )
    assert seen[0].iterations < seen[-1].iterations == result.iterations
    np.testing.assert_array_equal(seen[-1].image, result.image)


def _denoised(workers):
    counts = np.random.default_rng(0).poisson(1 + 20 * bs.shepp_logan(120))
    return image(counts, workers=workers)


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_processes_give_one_result():
    expected = _denoised(2)
    with multiprocessing.get_context("fork").Pool(2) as processes, ThreadPoolExecutor(2) as threads:
        for result in (*processes.map(_denoised, [1, 3]), *threads.map(_denoised, [1, 4])):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("frames", [1, 3])
def test_ctrl_c_ends_a_solve_that_would_never_end(frames):
    counts, before = np.tile(COUNTS, (frames, 10, 10)), threading.active_count()
    with pytest.raises(KeyboardInterrupt), ctrl_c():
        image(counts, psf=PSF, method="wavelet", weight=0.1, tol=1e-300, max_iter=10**9, workers=2)
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([[1, 9]], {"trials": 5}, r"at most trials, but counts\[0, 1\] is 9"),
        ([[1, -2]], {"method": "tv"}, r"non-negative unless.*noise=.*, but counts\[0, 1\] is -2"),
        (
            [[1, 2.5]],
            {"method": "tv"},
            r"whole numbers unless.*noise=.*, but counts\[0, 1\] is 2.5",
        ),
        ([[np.inf, 2]], {}, r"finite, but counts\[0, 0\] is inf"),
        ([[1, 2]], {"trials": [[3, np.inf]]}, r"trials\[0, 1\] is inf"),
        ([[1, 2]], {"trials": [3, 3, 3]}, r"trials has shape \(3,\)"),
        ([[1, 2]], {"exposure": [1, -1]}, r"exposure\[1\] is -1"),
        ([[1, 2]], {"exposure": [1, 0]}, r"0 where there is no exposure.*counts\[0, 1\] is 2"),
        ([[1, 2]], {"trials": 3, "background": 1}, "background must be a probability"),
        ([[1, 2]], {"mask": [0, 2]}, r"mask\[0, 1\] is 2"),
        (np.broadcast_to(0, (10**5, 10**5)), {}, "limit"),
        (COUNTS, {"psf": [[1, -1, 1]]}, r"psf\[0, 1\] is -1"),
        (COUNTS, {"psf": [[0]]}, "psf is 0 everywhere"),
        (COUNTS, {"psf": [1, 2, 1]}, "axes="),
        (COUNTS, {"mask": True}, "leaves no pixel"),
        (COUNTS, {"method": "bm3d"}, "method must be one of"),
        (COUNTS, {"weight": 1}, "takes no numeric weight"),
        (COUNTS, {"method": "tv", "weight": "best"}, 'number or "auto"'),
        (COUNTS, {"dispersion": 0}, "dispersion must be positive"),
        (COUNTS, {"method": "wavelet", "wavelet": "bior2.2"}, "not orthonormal"),
        (COUNTS, {"method": "patch", "psf": PSF}, "takes no psf"),
        (COUNTS, {"method": "log-tv", "background": 1}, "takes no background"),
        (COUNTS, {"method": "log-tv", "dispersion": 3}, "no finite dispersion"),
        (COUNTS, {"solver": "spiral"}, "takes no solver"),
        (COUNTS, {"trials": 50, "exposure": 2, "method": "tv"}, "trials with an exposure need"),
        (COUNTS, {"trials": 50, "dispersion": 2}, "either trials or dispersion"),
        ([1, 2], {"operator": np.eye(3)}, "one row for each"),
        ([1, 2], {"operator": -np.eye(2)}, r"operator\[0, 0\] is -1"),
        ([1, 2], {"operator": np.eye(2), "shape": (2, 2)}, "2 columns"),
        ([1, 2], {"operator": np.eye(2), "psf": [1]}, "not both"),
    ],
)
def test_bad_input_is_refused_with_its_cause(counts, options, message):
    with pytest.raises(ValueError, match=message):
        bs.reconstruct(counts, **options)


@pytest.mark.parametrize("method", ["auto", "tv", "wavelet"])
def test_a_misspelt_wavelet_is_refused_under_any_method(method):
    with pytest.raises(ValueError, match="'harr'"):
        bs.reconstruct(np.ones((4, 4)), method=method, wavelet="harr")
    bs.reconstruct(np.ones((4, 4)), method=method, wavelet="haar")  # as a run record spells it out


def test_a_stack_has_converged_if_all_its_signals_have():
    counts = np.random.default_rng(0).poisson([[[0]], [[5]]], (2, 20, 20))
    assert bs.reconstruct(counts, method="tv", weight=1).converged
    with pytest.warns(bs.ConvergenceWarning):
        converged = bs.reconstruct(counts, method="tv", weight=1, max_iter=1).converged
    assert not converged
    assert (~converged).tolist() == [False, True]
