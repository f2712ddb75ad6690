"""FITS files, against what Astropy makes of them."""

import os

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.wcs import WCS, DistortionLookupTable

import pybernstop as bs

COUNTS = np.random.default_rng(0).poisson(40, (12, 14)).astype(np.int16)
SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"}


def copy(source, *targets):
    """Pass the image from each file to the next, and give the last one's path."""
    for target in targets:
        found, source = bs.read(source), source.with_name(target)
        bs.write(source, found.values * 1.0, like=found)
    return source


@pytest.mark.parametrize("name", ["in.fits", "in.fits.gz"])
def test_world_coordinates_are_kept_and_scaling_is_not(tmp_path, name):
    sky = WCS(naxis=2)
    sky.wcs.ctype, sky.wcs.crval = list(SKY.values()), [266.4, -29.0]
    sky.wcs.cd = [[-3e-4, 4e-4], [4e-4, 3e-4]]
    header = sky.to_header() + fits.Header({"OBJECT": "Sgr A*"})
    fits.writeto(tmp_path / name, COUNTS.astype(np.uint16), header, checksum=True)
    source = bs.read(tmp_path / name)
    assert source.calibration.steps["X"] == (pytest.approx(5e-4), "deg")
    bs.write(tmp_path / "out.fits", source.values / 7, like=source)
    with fits.open(tmp_path / "out.fits", checksum=True) as (image,):
        np.testing.assert_array_equal(image.data, COUNTS / 7)
        assert image.header["OBJECT"] == "Sgr A*"
        found, expected = (wcs.all_pix2world([[2, 1]], 0) for wcs in (WCS(image.header), sky))
        np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("kind", ["cpdis", "det2im"])
@pytest.mark.parametrize("targets", [["a.fits"], ["a.fits", "b.npz", "c.fits"]])
def test_tables_of_distortion_are_kept(tmp_path, kind, targets):
    sky = WCS(fits.Header({**SKY, "CDELT1": -1e-3, "CDELT2": 1e-3, "CRVAL1": 30.0}))
    for axis, table in enumerate(np.random.default_rng(0).random((2, 4, 4), np.float32), 1):
        setattr(sky, f"{kind}{axis}", DistortionLookupTable(table, (1, 1), (1, 1), (4, 4)))
    parts = sky.to_fits()
    parts[0].data = COUNTS
    parts.writeto(tmp_path / "in.fits")
    with fits.open(copy(tmp_path / "in.fits", *targets)) as file:
        found = WCS(file[0].header, file).all_pix2world([[5, 7]], 0)
    np.testing.assert_allclose(found, sky.all_pix2world([[5, 7]], 0), rtol=1e-12)


def test_a_table_of_coordinates_is_kept(tmp_path):
    cards = {"CTYPE1": "WAVE-TAB", "CUNIT1": "m", "PS1_0": "WCS-TAB", "PS1_1": "WAVES"}
    waves = np.geomspace(1e-7, 1e-6, 14)
    column = fits.Column("WAVES", "14D", "m", dim="(1,14)", array=waves.reshape(1, 14, 1))
    table = fits.BinTableHDU.from_columns([column], name="WCS-TAB")
    fits.HDUList([fits.PrimaryHDU(COUNTS, fits.Header(cards)), table]).writeto(tmp_path / "in.fits")
    with fits.open(copy(tmp_path / "in.fits", "out.fits")) as file:
        assert WCS(file[0].header, file).all_pix2world([[3, 0]], 0)[0, 0] == pytest.approx(waves[3])


@pytest.mark.parametrize("kind", [None, fits.ImageHDU, fits.CompImageHDU])
def test_the_last_padding_may_be_missing_but_no_byte_of_data(tmp_path, kind):
    parts = [fits.PrimaryHDU(), kind(COUNTS)] if kind else [fits.PrimaryHDU(COUNTS)]
    fits.HDUList(parts).writeto(path := tmp_path / "a.fits")
    with fits.open(path, disable_image_compression=True) as file:
        end = file[-1].fileinfo()["datLoc"] + file[-1].size
    for size in end + 100, end:
        os.truncate(path, size)
        np.testing.assert_array_equal(bs.read(path).values, COUNTS)
    os.truncate(path, end - 1)
    with pytest.raises(ValueError, match="it is truncated"):
        bs.read(path)


@pytest.mark.parametrize(
    "cards",
    [
        {"PC1_1": -1e-3, "PC2_2": 2e-3},
        {"PC1_1": 3e-4, "PC1_2": -4e-4, "PC2_1": 4e-4, "PC2_2": 3e-4},
        {"PC1_1": 2.0, "PC2_2": 1e-3, "CDELT1": 1e-3},
        {"CDELT1": -1e-3, "CDELT2": 1e-3, "CROTA2": 30.0},
        {"CD1_2": 1e-3, "CD2_1": 2e-3},
    ],
)
def test_the_pixel_size_is_that_of_the_world_coordinates(tmp_path, cards):
    fits.writeto(tmp_path / "a.fits", COUNTS, header := fits.Header(SKY | cards))
    steps = bs.read(tmp_path / "a.fits").calibration.steps
    expected = [scale.value for scale in WCS(header).proj_plane_pixel_scales()]
    assert [steps["X"][0], steps["Y"][0]] == pytest.approx(expected)


@pytest.mark.parametrize("inherit", [True, False])
def test_an_extension_keeps_the_cards_that_it_inherits(tmp_path, inherit):
    primary = fits.PrimaryHDU(header=fits.Header({"TELESCOP": "HST", "EXPTIME": 1, "BUNIT": "e"}))
    image = fits.ImageHDU(COUNTS, fits.Header({"INHERIT": inherit, "EXPTIME": 2}), "SCI")
    fits.HDUList([primary, image]).writeto(tmp_path / "in.fits")
    header = fits.getheader(copy(tmp_path / "in.fits", "out.fits"))
    assert (header["EXPTIME"], "TELESCOP" in header) == (2, inherit)
    assert not {"INHERIT", "BUNIT"} & set(header)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("Å", "AA"),
        ("\u212b", "AA"),
        ("µm", "um"),
        ("microns", "um"),
        ("sec", "s"),
        ("1/nm", "1/nm"),
    ],
)
def test_units_are_written_as_fits_spells_them(tmp_path, unit, expected):
    bs.write(tmp_path / "a.fits", COUNTS, like=bs.Calibration("YX", {"X": (2, unit)}))
    header = fits.getheader(tmp_path / "a.fits")
    assert header["CDELT1"] * units.Unit(header["CUNIT1"], format="fits") == 2 * units.Unit(
        expected
    )


def test_the_pixel_size_of_other_formats_comes_back_unless_fits_lacks_its_unit(tmp_path):
    steps = {"X": (0.25, "µm"), "Y": (2, "Å")}
    like = bs.Calibration("ZYX", {**steps, "Z": (1, "slice")})
    with pytest.warns(bs.DataWarning, match="no unit 'slice'"):
        bs.write(tmp_path / "a.fits", COUNTS[None], like=like)
    found = bs.read(tmp_path / "a.fits").calibration
    assert (found.axes, found.steps) == ("ZYX", steps)
