"""PSFs and operators on the command line."""

import numpy as np
import pytest
from scipy import io, sparse

import pybernstop as bs

COUNTS = bs.simulate_counts(5 + 50 * bs.shepp_logan(32), psf=1.5, rng=0)
OPTICS = "--na 1.4 --wavelength 0.52 --pinhole 1"


def save(name, values, unit="µm", **sizes):
    steps = {axis: (size, unit) for axis, size in sizes.items()}
    bs.write(name, values, like=bs.Calibration("ZYX"[-values.ndim :], steps))


def gaussian(*widths):
    return np.outer(*(np.exp(-((np.arange(-15, 16) / w) ** 2) / 2) for w in widths))


def assert_like(counts, psf, rtol=1e-5, **options):
    expected = bs.reconstruct(counts, psf=psf, method="learned", **options).image
    assert np.linalg.norm(bs.read("o.tif").values - expected) < rtol * np.linalg.norm(expected)


def test_a_number_is_a_gaussian(run):
    save("a.tif", COUNTS)
    run("reconstruct a.tif --psf 1.5 --method learned -o o.tif")
    assert_like(COUNTS, 1.5)


@pytest.mark.parametrize(("unit", "y", "x"), [("µm", 0.05, 0.05), ("nm", 50, 100)])
def test_a_psf_file_is_resampled_to_the_image(run, unit, y, x):
    save("a.tif", COUNTS, X=0.1, Y=0.1)
    save("psf.tif", gaussian(3, 3 * y / x), unit, X=x, Y=y)
    assert "resampled" in run("reconstruct a.tif --psf psf.tif --method learned -o o.tif").output
    assert_like(COUNTS, 1.5, 0.03)


def test_a_raw_bead_is_centred_before_it_is_resampled(run):
    bead = np.random.default_rng(0).poisson(100 + 9000 * np.roll(gaussian(3, 3), 5, 0))
    save("a.tif", COUNTS, X=0.1, Y=0.1)
    save("psf.tif", bead, X=0.05, Y=0.05)
    assert "centred" in run("reconstruct a.tif --psf psf.tif -o o.tif").output
    expected = bs.reconstruct(COUNTS, psf=1.5).image
    assert np.linalg.norm(bs.read("o.tif").values - expected) < 0.06 * np.linalg.norm(expected)


def test_a_psf_file_without_a_pixel_size_stays_as_it_is(run):
    save("a.tif", COUNTS, X=0.1, Y=0.1)
    save("psf.tif", gaussian(1.5, 1.5))
    run("reconstruct a.tif --psf psf.tif --method learned -o o.tif")
    assert_like(COUNTS, 1.5, 1e-3)
    save("psf.tif", gaussian(1.5, 1.5), X=350, Y=350)
    assert "too unlike" in run("reconstruct a.tif --psf psf.tif -o p.tif", 1).output


@pytest.mark.parametrize(("flags", "z_step"), [("", 0.4), ("--axes YX", None)])
def test_optics_take_their_sampling_from_the_file(run, flags, z_step):
    stack = np.stack([COUNTS] * 3)
    save("a.tif", stack, X=0.08, Y=0.08, Z=0.4)
    run(f"reconstruct a.tif {OPTICS} {flags} --method learned -o o.tif")
    psf = bs.microscope_psf(na=1.4, wavelength=0.52, pinhole=1, pixel_size=0.08, z_step=z_step)
    assert_like(stack, psf, 1e-4, axes=range(-psf.ndim, 0))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(OPTICS, "--pixel-size"), ("--na 1.4", "--wavelength"), (f"{OPTICS} --psf 2", "no --psf")],
)
def test_incomplete_optics_are_refused(run, flags, cause):
    assert cause in run(f"reconstruct counts.npy {flags} -o o.tif", 1).output


@pytest.mark.parametrize("name", ["m.npz", "m.mtx", "m.mat"])
def test_a_sparse_operator_is_read(run, name):
    matrix = sparse.csr_matrix(np.eye(9, 8) + np.eye(9, 8, -1))
    sparse.save_npz("m.npz", matrix)
    io.mmwrite("m.mtx", matrix)
    io.savemat("m.mat", {"A": matrix})
    np.save("y.npy", counts := np.arange(9))
    run(f"reconstruct y.npy --operator {name} --method tv --weight 1 -o x.npy")
    expected = bs.reconstruct(counts, operator=matrix, method="tv", weight=1).image
    np.testing.assert_allclose(np.load("x.npy"), expected, 1e-5)


def test_a_sparse_operator_that_points_outside_itself_is_refused(run):
    np.savez("m.npz", format="csr", shape=(1, 2), data=[1.0], indices=[7], indptr=[0, 1])
    np.save("y.npy", [3])
    assert "cannot read" in run("reconstruct y.npy --operator m.npz -o x.npy", 1).output


def test_simulation_takes_a_psf_as_reconstruction_does(run):
    scene = np.pad([[1e7]], 10)
    save("a.tif", scene, X=0.1, Y=0.1)
    save("psf.tif", gaussian(3, 3), X=0.05, Y=0.05)
    run("simulate-counts a.tif --psf psf.tif -o o.tif")
    expected = bs.simulate_counts(scene, psf=1.5, rng=0)
    assert bs.read("o.tif").values.max() == pytest.approx(expected.max(), 0.05)
    save("b.tif", np.pad([[[1e3]]], 2), Z=0.4)
    save("box.tif", np.ones((3, 3, 3)))
    run("simulate-counts b.tif --psf box.tif -o o.tif")
    assert bs.read("o.tif").values[1].any()
