"""PSFs from beads, and raw beads that are given as a PSF."""

import numpy as np
import pytest
from scenes import cells, error
from scipy import ndimage, special

import pybernstop as bs
from pybernstop.diagnosis.psf import clean_psf
from pybernstop.model.psf import as_psf

WIDEFIELD = {"na": 1.2, "wavelength": 0.52, "pixel_size": 0.1, "z_step": 0.25}


def spot(shape, centre, widths):
    """A Gaussian of height 1."""
    return np.exp(-np.sum(((np.indices(shape).T - centre) / widths) ** 2, axis=-1).T / 2)


def distance(psf, widths):
    """The fraction of its light that lies elsewhere than in a centred Gaussian."""
    expected = spot(psf.shape, np.array(psf.shape) // 2, widths)
    return np.abs(psf - expected / expected.sum()).sum() / 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("depth", "widths"), [((), (1.3, 1.8)), ((21,), (2.2, 1.3, 1.5))])
def test_beads_are_found_centred_and_averaged(depth, widths, seed):
    rng, shape = np.random.default_rng(seed), (*depth, 90, 90)
    places = np.add([(20, 20), (22, 65), (45, 42), (70, 18), (68, 70)], rng.uniform(-2, 2, (5, 2)))
    places = [*places, (45, 70), (45, 74), (0.5, 45)]  # a pair, and a bead on the edge
    light = sum(
        rng.uniform(1000, 2000) * spot(shape, (*rng.uniform(9, 11, len(depth)), *place), widths)
        for place in places
    )
    stack = rng.poisson(light + 100).astype(np.uint16)
    stack[(*[10] * len(depth), 24, 25)] = 30_000  # a hot pixel beside a bead
    psf = bs.psf_from_beads(stack)
    assert psf.sum() == pytest.approx(1)
    assert distance(psf, widths) < 0.04
    assert bs.psf_from_beads(stack, shape=[8] * len(shape)).shape == (8,) * len(shape)


def test_a_widefield_bead_keeps_its_light_from_out_of_focus():
    ideal = bs.microscope_psf(**WIDEFIELD)
    stack = np.random.default_rng(0).poisson(2e4 * np.pad(ideal, (2, 5)) / ideal.max() + 100)
    assert np.abs(bs.psf_from_beads(stack, shape=ideal.shape) - ideal).sum() / 2 < 0.12


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        (np.random.default_rng(0).poisson(100, (9, 40, 40)), "no bead"),
        (np.zeros((9, 9)), "no bead"),
        (np.ones(9), "axes"),
        (np.full((9, 9), np.nan), "finite"),
    ],
)
def test_a_stack_without_beads_is_refused(stack, cause):
    with pytest.raises(ValueError, match=cause):
        bs.psf_from_beads(stack)


@pytest.mark.parametrize(
    ("side", "offset", "floor"), [(25, (7, 0), 140), (32, (-3.4, 4.5), 2), (21, (0, 0), 1000)]
)
def test_a_raw_bead_does_as_well_as_the_true_psf(side, offset, floor):
    counts = bs.simulate_counts(truth := 50 * cells()[:64, :64], psf=1.5, rng=0)
    bead = 7000 * spot((side, side), np.add(offset, side // 2), 1.5) + floor
    with pytest.warns(bs.DataWarning, match="centred and stripped of its floor"):
        result = bs.reconstruct(counts, psf=np.random.default_rng(0).poisson(bead))
    assert distance(result.psf, 1.5) < 0.03
    assert error(result.image, truth) < 1.15 * error(bs.reconstruct(counts, psf=1.5).image, truth)


def test_a_raw_widefield_stack_loses_a_floor_of_a_few_counts():
    ideal = np.pad(bs.microscope_psf(**WIDEFIELD)[:, 20:-20, 20:-20], [(10, 10), (0, 0), (0, 0)])
    psf, change = clean_psf(
        as_psf(np.random.default_rng(0).poisson(3e3 * ideal / ideal.max() + 3), 3)
    )
    assert change
    assert np.abs(psf - ideal / ideal.sum()).sum() / 2 < 0.15


def _with_coma(side, depths):
    y, x = np.mgrid[:side, :side] / side * 4 - 2
    r2 = x**2 + y**2
    pupils = [(r2 < 1) * np.exp(2j * (r2 * x + (x**2 - y**2) / 3 + z * r2)) for z in depths]
    return np.fft.fftshift(np.abs(np.fft.fft2(pupils)) ** 2, (1, 2)).squeeze()


COMPUTED = {
    "box": np.ones((7, 7)),
    "streak": np.eye(9),
    "truncated": as_psf(2, 2)[5:-5, 5:-5],
    "off centre": spot((21, 21), (6, 12), 1.5),
    "even": spot((16, 16), (7.5, 7.5), 1.5),
    "even and truncated": spot((8, 8), (4, 4), 3),
    "haze": np.pad(as_psf(1.5, 2), 6) + 5e-4,
    "rounding errors": ndimage.shift(np.pad(as_psf(1.5, 2), 8), (2.3, 0)).clip(0),
    "rings": special.sinc(np.hypot(*np.ogrid[-20:21, -20:21]) / 3) ** 2,
    "coma": _with_coma(32, [0]),
    "coma in a volume": _with_coma(32, range(-8, 9)),
    "widefield": bs.microscope_psf(**WIDEFIELD),
    "confocal": bs.microscope_psf(**WIDEFIELD, pinhole=1),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_computed_psf_is_not_taken_for_a_raw_bead(name):
    psf = COMPUTED[name] / COMPUTED[name].sum()
    cleaned, change = clean_psf(psf)
    assert not change
    np.testing.assert_array_equal(cleaned, psf)


def test_a_real_light_sheet_bead(measured_data):
    with np.load(measured_data / "detectors/bead.npz") as data:
        bead = data["bead"]
    # The light of a box around the bead, above that of the same box in a corner.
    light = bead[10:51, 27:52, 20:45].sum(dtype=float) - bead[10:51, :25, :25].sum(dtype=float)
    for psf in bs.psf_from_beads(bead), clean_psf(as_psf(bead, 3))[0]:
        assert np.unravel_index(psf.argmax(), psf.shape) == tuple(np.array(psf.shape) // 2)
        assert psf.max() == pytest.approx((bead.max() - np.median(bead)) / light, rel=0.15)
