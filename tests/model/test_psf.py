"""Making and resampling point-spread functions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, special

import pybernstop as bs
from pybernstop.model.psf import as_psf, narrow_psf, resample_psf

LOW_NA = {"na": 0.3, "wavelength": 0.6, "pixel_size": 0.1}
AIRY = 0.61 * 0.6 / 0.3  # the radius, in µm


def moments(psf):
    """The mean and the σ along the last axis, about the centre."""
    profile, places = psf.sum(axis=0), np.arange(psf.shape[1]) - psf.shape[1] // 2
    return profile @ places, np.sqrt(profile @ places**2 - (profile @ places) ** 2)


def airy(side, radius):
    v = 3.8317 * np.hypot(*(np.indices((side, side)) - side // 2)) / radius + 1e-9
    return (2 * special.j1(v) / v) ** 2


def test_a_number_is_a_gaussian():
    assert moments(as_psf(1.5, 2)) == pytest.approx((0, 1.5), abs=1e-3)
    assert as_psf(1, 3).shape == (9, 9, 9)


@pytest.mark.parametrize("width", [0, -1, np.nan, 300, 1e6])
def test_a_bad_width_is_refused(width):
    with pytest.raises(ValueError, match="psf"):
        bs.reconstruct(np.ones((8, 8)), psf=width)


def test_a_psf_may_be_larger_than_the_image_but_not_wider():
    psf = bs.microscope_psf(na=1.2, wavelength=0.52, pixel_size=0.1, z_step=0.25)
    counts = np.random.default_rng(0).poisson(50, (3, 12, 12))
    np.testing.assert_allclose(bs.reconstruct(counts, psf=psf, axes=(0, 1, 2)).image, 50, rtol=0.15)
    with pytest.raises(ValueError, match="only 12 across"):
        bs.reconstruct(counts[0], psf=as_psf(40, 2))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(factor=st.floats(0.4, 3), before=st.integers(0, 3), after=st.integers(0, 3))
def test_resampling_scales_the_width_and_the_offset(factor, before, after):
    psf = np.pad(as_psf(3, 2), ((0, 0), (before, after)))
    scaled, (centre, width) = resample_psf(psf, [1, factor]), moments(psf)
    assert scaled.sum() == pytest.approx(1)
    pixel = (1 - factor**2) / 12  # the variance that summing over a pixel adds
    expected = factor * centre, np.sqrt((factor * width) ** 2 + pixel)
    assert moments(scaled) == pytest.approx(expected, abs=0.01)


def test_narrowing_keeps_the_peak_in_place():
    psf = np.pad(as_psf(3, 2), ((0, 0), (6, 0)))
    assert moments(narrow_psf(psf, 0.7)) == pytest.approx((3, 2.1), abs=0.02)


class TestMicroscope:
    def test_widefield_is_the_airy_pattern(self):
        psf = bs.microscope_psf(**LOW_NA)
        np.testing.assert_allclose(psf / psf.max(), airy(len(psf), AIRY / 0.1), atol=0.015)

    def test_along_the_axis_it_is_a_squared_sinc(self):
        axis = (psf := bs.microscope_psf(**LOW_NA, z_step=2))[:, *np.array(psf.shape[1:]) // 2]
        depths = 2 * (np.arange(len(axis)) - len(axis) // 2)
        expected = np.sinc(depths * (1 - np.sqrt(1 - 0.3**2)) / 0.6) ** 2
        np.testing.assert_allclose(axis / axis.max(), expected, atol=0.015)

    @pytest.mark.parametrize("pinhole", [0.3, 1, 3])
    def test_confocal_is_excitation_times_what_passes_the_pinhole(self, pinhole):
        psf = bs.microscope_psf(**LOW_NA, pinhole=pinhole, excitation=0.5)
        side, radius = len(psf), AIRY / 0.1
        hole = np.hypot(*(np.indices((side, side)) - side // 2)) < pinhole * radius
        passed = signal.fftconvolve(airy(2 * side - 1, radius), hole, "valid")
        expected = airy(side, radius * 0.5 / 0.6) * passed
        np.testing.assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.03)

    def test_at_high_aperture_it_follows_the_vectorial_integrals(self):
        """The oracle adds up the plane waves of the pupil, with no Bessel functions."""
        psf = bs.microscope_psf(na=1.4, wavelength=0.52, pixel_size=0.02, z_step=0.3)
        theta = np.arcsin(1.4 / 1.518) * (np.arange(60)[:, None] + 0.5) / 60
        phi, (s, c) = np.linspace(0, 2 * np.pi, 60, endpoint=False), (np.sin(theta), np.cos(theta))
        radial = np.stack(np.broadcast_arrays(c * np.cos(phi), c * np.sin(phi), -s))
        azimuthal = np.stack(np.broadcast_arrays(-np.sin(phi), np.cos(phi), 0 * s))
        circular = (radial + 1j * azimuthal) * np.exp(1j * phi) * np.sqrt(c) * s
        z, x = np.mgrid[:2, :25][..., None, None]
        waves = np.exp(2j * np.pi * 1.518 / 0.52 * (0.3 * z * c + 0.02 * x * s * np.cos(phi)))
        expected = np.sum(np.abs(np.einsum("etp,zxtp->ezx", circular, waves)) ** 2, axis=0)
        z, y, x = np.array(psf.shape) // 2
        np.testing.assert_allclose(
            psf[z : z + 2, y, x : x + 25] / psf.max(), expected / expected.max(), atol=0.01
        )

    @pytest.mark.parametrize(
        ("wrong", "cause"),
        [
            ({"wavelength": 520}, "µm"),
            ({"na": 1.4, "index": 1.33}, "index"),
            ({"pixel_size": 1e-7}, "psf"),
            ({"pinhole": 1, "excitation": 0.7}, "excitation"),
        ],
    )
    def test_impossible_optics_are_refused(self, wrong, cause):
        with pytest.raises(ValueError, match=cause):
            bs.microscope_psf(**LOW_NA | wrong)
