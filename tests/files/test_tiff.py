import logging
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

import pybernstop as bs

STACK = np.random.default_rng(0).poisson(40, (2, 5, 6, 7)).astype(np.uint16)


def test_a_result_is_a_float32_imagej_tiff_with_the_calibration_of_its_input(tmp_path):
    metadata = {"axes": "TZYX", "unit": "\\u00B5m", "spacing": 1.5, "finterval": 20, "tunit": "ms"}
    tifffile.imwrite(tmp_path / "in.tif", STACK, imagej=True, resolution=(4, 2), metadata=metadata)
    source = bs.read(tmp_path / "in.tif")
    steps = {"X": (0.25, "µm"), "Y": (0.5, "µm"), "Z": (1.5, "µm"), "T": (20, "ms")}
    assert source.calibration == bs.Calibration("TZYX", steps)
    bs.write(tmp_path / "out.tif", STACK / 4, like=source)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("TZYX", (4, 2))
        lines = set(file.pages[0].description.splitlines())
        assert {"unit=\\u00B5m", "spacing=1.5", "finterval=20.0", "tunit=ms"} <= lines
        np.testing.assert_array_equal(file.asarray(), np.float32(STACK / 4), strict=True)


def test_ome_axes_reach_imagej_in_its_order_and_come_back_in_their_own(tmp_path):
    metadata = {"axes": "CZYX", "PhysicalSizeX": 80, "PhysicalSizeXUnit": "nm", "PhysicalSizeZ": 2}
    tifffile.imwrite(tmp_path / "in.ome.tif", STACK, metadata=metadata)
    source = bs.read(tmp_path / "in.ome.tif")
    assert source.calibration == bs.Calibration("CZYX", {"X": (80, "nm"), "Z": (2, "µm")})
    bs.write(tmp_path / "out.tif", source.values, like=source)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), STACK.swapaxes(0, 1))
    result = bs.read(tmp_path / "out.tif")
    np.testing.assert_array_equal(result.values, STACK)
    assert result.calibration.axes == "CZYX"
    assert result.calibration.steps["X"] == (pytest.approx(80), "nm")
    assert result.calibration.steps["Z"] == (2, "µm")


@pytest.mark.parametrize("steps", [{}, {"X": (0.5, "nm"), "Y": (0.5, "nm")}])
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 7), (7, 1), (1, 4, 5), (3, 4, 5), (4, 5, 3), (4, 5, 1), (2, 1, 3, 1, 5)]
)
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_any_shape_comes_back(tmp_path, name, shape, steps):
    values = np.random.default_rng(0).random(shape, np.float32)
    bs.write(tmp_path / name, values, like=bs.Calibration(steps=steps))
    result = bs.read(tmp_path / name)
    np.testing.assert_array_equal(result.values, values, strict=True)
    assert result.calibration.steps == steps


def test_too_many_axes_for_imagej_keep_their_values_and_warn(tmp_path):
    calibration = bs.Calibration(steps={"X": (1, "m")})
    with pytest.warns(bs.DataWarning, match="pixel size is not kept"):
        bs.write(tmp_path / "a.tif", np.ones((2,) * 6), like=calibration)
    assert bs.read(tmp_path / "a.tif").values.shape == (2,) * 6


def test_a_unit_stays_text_in_the_header(tmp_path):
    steps = dict.fromkeys("XY", (2.0, "Å\nframes=9 \\u0041"))
    bs.write(tmp_path / "a.tif", STACK[0, 0], like=bs.Calibration("YX", steps))
    assert bs.read(tmp_path / "a.tif").calibration == bs.Calibration("YX", steps)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert "frames" not in file.imagej_metadata


def test_screen_resolution_is_not_a_pixel_size(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 0], resolution=(72, 72), resolutionunit="inch")
    assert bs.read(tmp_path / "a.tif").calibration.steps == {}


def test_imagej_signed_data_and_lookup_tables_give_the_counts(tmp_path):
    offset = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite(tmp_path / "signed.tif", STACK[0] + 32768, imagej=True, metadata=offset)
    green = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "green.tif", STACK[0].astype(np.uint8), colormap=green)
    for name in "signed.tif", "green.tif":
        np.testing.assert_array_equal(bs.read(tmp_path / name).values, STACK[0])


@pytest.mark.parametrize("level", [logging.WARNING, logging.CRITICAL])  # users silence tifffile
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"metadata": None},
        {"ome": True},
        {"tile": (32, 32)},
        {"compression": "zlib"},
    ],
)
def test_a_truncated_stack_is_neither_shortened_nor_padded(tmp_path, caplog, options, level):
    caplog.set_level(level, "tifffile")
    stack = np.random.default_rng(0).poisson(40, (6, 50, 50)).astype(np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, **options)
    content = path.read_bytes()
    for share in np.linspace(0.05, 0.9, 12):
        path.write_bytes(content[: int(share * len(content))])
        with pytest.raises(ValueError, match="cannot read"):
            bs.read(path)


@pytest.mark.parametrize(("pixels", "per"), [(40_000, "centimeter"), (4, "inch"), (4, "none")])
def test_imagej_heeds_centimetres_and_offsets_only_whole_numbers(tmp_path, pixels, per):
    header = {"description": "ImageJ=1.53t\nunit=um\ncf=0\nc0=-32768.0\nc1=1.0\n", "metadata": None}
    scale = {"resolution": (pixels, pixels), "resolutionunit": per}
    tifffile.imwrite(tmp_path / "a.tif", np.float32(STACK[0, 0]), **header, **scale)
    found = bs.read(tmp_path / "a.tif")
    np.testing.assert_array_equal(found.values, STACK[0, 0])
    assert found.calibration.steps["X"] in [(0.25, "µm"), (0.25, "um")]


@pytest.mark.parametrize("unit", [r"\u00B5m", r"\u005Cu00B5m", r"\\u00B5m"])
def test_a_unit_that_was_escaped_twice_is_read(tmp_path, unit):
    header = {"description": f"ImageJ=1.11a\nunit={unit}\n", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 0], resolution=(4, 4), resolutionunit=1, **header)
    assert bs.read(tmp_path / "a.tif").calibration.steps["X"] == (0.25, "µm")


def test_many_samples_are_channels_and_not_colours(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0], photometric="rgb", planarconfig="separate")
    found = bs.read(tmp_path / "a.tif")
    assert (found.calibration.axes, found.values.shape) == ("CYX", (5, 6, 7))


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(
    ("axes", "shape", "stored"),
    [
        ("CYX", (2, 5, 6), {"C": 2, "Y": 5, "X": 6}),
        ("YXC", (5, 6, 2), {"C": 2, "Y": 5, "X": 6}),
        ("TCYX", (1, 2, 5, 6), {"C": 2, "Y": 5, "X": 6}),
        ("TCZX", (3, 2, 5, 6), {"T": 3, "C": 2, "Y": 5, "X": 6}),
        ("YCZX", (3, 2, 5, 6), {"Z": 5, "C": 2, "Y": 3, "X": 6}),
    ],
)
def test_channels_stay_channels_with_their_names(tmp_path, name, axes, shape, stored):
    values = np.random.default_rng(0).random(shape, np.float32)
    steps = {axis: (2.0**-n, "µm") for n, axis in enumerate(axes) if axis in "XYZ"}
    calibration = bs.Calibration(axes, steps, channels=['<a & "b">', "GFP µ"])
    bs.write(tmp_path / name, values, like=calibration)
    with tifffile.TiffFile(tmp_path / name) as file:
        sizes = dict(zip(file.series[0].axes, file.series[0].shape, strict=True))
        assert (file.is_ome, sizes) == ("ome" in name, stored)
    result = bs.read(tmp_path / name)
    np.testing.assert_array_equal(result.values, values)
    assert result.calibration == calibration


def test_ome_gets_only_units_that_it_knows(tmp_path):
    steps = {"X": (2, "micron"), "Y": (2, "um"), "Z": (1, "furlong"), "T": (3, "sec")}
    with pytest.warns(bs.DataWarning, match="no unit 'furlong'"):
        bs.write(tmp_path / "a.ome.tif", STACK, like=bs.Calibration("TZYX", steps))
    expected = {"X": (2, "µm"), "Y": (2, "µm"), "T": (3, "s")}
    assert bs.read(tmp_path / "a.ome.tif").calibration.steps == expected


@pytest.mark.parametrize("metres", [3e-13, 5e-11, 2.4e-10, 1e-9, 2.5e-7])
def test_a_tiny_pixel_keeps_its_size(tmp_path, metres):
    steps = {"X": (metres, "m"), "Y": (2 * metres, "meter"), "Z": (9 * metres, "m")}
    bs.write(tmp_path / "a.tif", STACK[0], like=bs.Calibration("ZYX", steps))
    sizes = {"m": 1, "meter": 1, "µm": 1e-6, "nm": 1e-9, "pm": 1e-12}
    for axis, (size, unit) in bs.read(tmp_path / "a.tif").calibration.steps.items():
        assert size * sizes[unit] / steps[axis][0] == pytest.approx(1)


def test_a_pixel_size_that_tiff_cannot_hold_is_left_out_with_a_warning(tmp_path):
    like = bs.Calibration("YX", dict.fromkeys("XY", (1e-11, "rad")))
    with pytest.warns(bs.DataWarning, match="cannot hold a pixel size"):
        bs.write(tmp_path / "a.tif", STACK[0, 0], like=like)
    assert bs.read(tmp_path / "a.tif").calibration.steps == {}


@pytest.mark.parametrize("mode", ["composite", "color", "grayscale"])
def test_channels_keep_their_lookup_tables_and_their_mode(tmp_path, mode):
    tables = list(np.random.default_rng(0).integers(0, 256, (5, 3, 256), np.uint8))
    metadata = {"axes": "ZCYX", "mode": mode, "LUTs": tables}
    tifffile.imwrite(tmp_path / "in.tif", STACK, imagej=True, metadata=metadata)
    bs.write(tmp_path / "out.tif", STACK / 2, like=bs.read(tmp_path / "in.tif"))
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.imagej_metadata["mode"] == mode
        np.testing.assert_array_equal(file.imagej_metadata["LUTs"], tables)


def test_ome_colours_reach_both_kinds_of_tiff(tmp_path):
    red, cyan = -16776961, 16777215
    metadata = {"axes": "CZYX", "Channel": {"Color": [red, cyan]}}
    tifffile.imwrite(tmp_path / "in.ome.tif", STACK, metadata=metadata)
    for name in "out.tif", "out.ome.tif":
        bs.write(tmp_path / name, STACK, like=bs.read(tmp_path / "in.ome.tif"))
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.imagej_metadata["mode"] == "composite"
        brightest = [table[:, -1].tolist() for table in file.imagej_metadata["LUTs"]]
        assert brightest == [[255, 0, 0], [0, 255, 255]]
    image = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "out.ome.tif"))["OME"]["Image"]
    assert [channel["Color"] for channel in image["Pixels"]["Channel"]] == [red, cyan]


def test_series_are_picked_by_number(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(STACK[0])
        file.write(STACK[1, 0])
    with pytest.raises(ValueError, match=r"0 \(5, 6, 7\), 1 \(6, 7\)"):
        bs.read(tmp_path / "a.tif")
    np.testing.assert_array_equal(bs.read(tmp_path / "a.tif", "1").values, STACK[1, 0])


def test_every_file_of_an_ome_set_is_an_input_and_none_may_be_missing(tmp_path):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}'
        "</UUID></TiffData>"
        for z in range(2)
    )
    for z in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="7" SizeY="6" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels>'
            "</Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", STACK[0, z], description=xml, metadata=None)
    source = bs.read(tmp_path / "0.ome.tif")
    np.testing.assert_array_equal(source.values, STACK[0, :2])
    with pytest.raises(ValueError, match="replace the input"):
        bs.write(tmp_path / "1.ome.tif", source.values, like=source)
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(ValueError, match="planes are missing"):
        bs.read(tmp_path / "0.ome.tif")


def test_a_missing_codec_is_named_with_its_command(tmp_path, monkeypatch):
    Image.fromarray(STACK[0, 0]).save(tmp_path / "a.tif", compression="tiff_lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", {})
    with pytest.raises(ImportError, match=r"pybernstop\[codecs\]"):
        bs.read(tmp_path / "a.tif")


@pytest.mark.parametrize("value", [1e39, 2**24 + 1])
def test_what_float32_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"float32 .* values\[0, 1\]"):
        bs.write(tmp_path / "a.tif", [[1, value]])
    assert not list(tmp_path.iterdir())
