"""Leica LIF and Becker & Hickl SDT files."""

import struct
from pathlib import Path

import numpy as np
import pytest
from sdtfile import sdtfile

import pybernstop as bs

# From sdtfile.sdtwrite: DECAYS in bins of 1 ns, with the laser's rate then set to 62.5 MHz.
SDT = (Path(__file__).parent / "decays.sdt").read_bytes()
DECAYS = np.arange(96).reshape(2, 3, 16)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (62.5e6, DECAYS),
        (50e6, np.dstack([DECAYS, np.zeros((2, 3, 4))])),
        (125e6, DECAYS[..., :8] + DECAYS[..., 8:]),
        (1e3, DECAYS),
        (0, DECAYS),
    ],
)
def test_sdt_histograms_are_one_period_long(tmp_path, rate, expected):
    path = tmp_path / "a.sdt"
    path.write_bytes(SDT.replace(struct.pack("<f", 62.5e6), struct.pack("<f", rate)))
    found = bs.read(path, "histograms")
    np.testing.assert_array_equal(found.values, expected)
    assert (found.calibration.axes, found.period) == ("YXH", pytest.approx(expected.shape[-1]))
    np.testing.assert_array_equal(bs.read(path, "photons").values, DECAYS.sum(axis=-1))


@pytest.mark.parametrize("lost", [1, 40, 150])
def test_a_truncated_sdt_file_is_not_filled_with_zeros(tmp_path, lost):
    (tmp_path / "a.sdt").write_bytes(SDT[:-lost])
    with pytest.raises(ValueError, match="cannot read"):
        bs.read(tmp_path / "a.sdt")


def save_sdt(path, blocks, description_bytes=None, **fields):
    """Uncompressed blocks of curves, with one description that has these `fields`."""
    kinds = sdtfile.FILE_HEADER, sdtfile.MEASURE_INFO, sdtfile.BLOCK_HEADER
    header, description, block_header = (np.zeros((), kind).view(np.recarray) for kind in kinds)
    for name, value in {"adc_re": 8, "tac_r": 8e-9, "tac_g": 1, **fields}.items():
        description[name] = value
    info = b"*IDENTIFICATION\r\n  ID        : \x04SPC Setup & Data File\x04\r\n*END\r\n\r\n"
    body = info + description.tobytes()[:description_bytes]
    header.revision, header.header_valid, header.no_of_meas_desc_blocks = 15, 0x5555, 1
    header.info_offs, header.info_length = header.nbytes, len(info)
    header.meas_desc_block_offs = header.nbytes + len(info)
    header.meas_desc_block_length = len(body) - len(info)
    header.data_block_offs, header.no_of_data_blocks = header.nbytes + len(body), len(blocks)
    for block in blocks:
        start, data = header.nbytes + len(body) + block_header.nbytes, block.astype("<u2").tobytes()
        block_header.data_offs, block_header.next_block_offs = start, start + len(data)
        block_header.block_type, block_header.block_length = 0x69, len(data)
        body += block_header.tobytes() + data
    path.write_bytes(header.tobytes() + body)
    return path


@pytest.mark.parametrize(
    ("length", "shape"), [(130, (15, 8)), (181, (3, 5, 8)), (211, (3, 5, 8)), (512, (3, 5, 8))]
)
def test_an_sdt_description_may_end_early(tmp_path, length, shape):
    decays = np.arange(120).reshape(shape)
    found = bs.read(save_sdt(tmp_path / "a.sdt", [decays], length, scan_y=3, scan_x=5))
    np.testing.assert_array_equal(found.values, decays)
    assert found.period == pytest.approx(8)


@pytest.mark.parametrize("stored", [(3, 5), (3, 8), (4, 8)])
@pytest.mark.parametrize("routes", [(1, 2), (3, 1), (2, 2)])
@pytest.mark.parametrize("shared", [True, False])
def test_routed_detectors_are_channels_whatever_the_padding(tmp_path, stored, routes, shared):
    decays = np.random.default_rng(0).poisson(5, (np.prod(routes), 3, 5, 8))
    padded = np.pad(decays, [(0, 0), (0, stored[0] - 3), (0, stored[1] - 5), (0, 0)])
    fields = {"image_y": 3, "image_x": 5, "image_ry": routes[0], "image_rx": routes[1]}
    found = bs.read(save_sdt(tmp_path / "a.sdt", [padded] if shared else padded, **fields))
    np.testing.assert_array_equal(found.values, decays)
    assert found.calibration.axes == "CYXH"


def test_photons_outside_an_sdt_image_are_not_dropped(tmp_path):
    path = save_sdt(tmp_path / "a.sdt", [np.ones((2, 3, 8, 8))], image_y=3, image_x=5)
    with pytest.raises(ValueError, match="photons outside its image of 3 by 5"):
        bs.read(path)


def lif(**series):
    """A file of 8-bit XZ sections, with pixels 0.5 µm wide and 2 µm deep."""
    elements, blocks = "", b""
    for name, values in series.items():
        depth, width = values.shape
        axes = "".join(
            f'<DimensionDescription DimID="{number}" NumberOfElements="{size}" Origin="0" '
            f'Length="{step * (size - 1)}" Unit="m" BitInc="0" BytesInc="{stride}"/>'
            for number, size, step, stride in [(1, width, 5e-7, 1), (3, depth, 2e-6, width)]
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels><ChannelDescription '
            'DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" Min="0" Max="255"'
            ' Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="0" BitInc="0"/></Channels>'
            f"<Dimensions>{axes}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{values.size}" MemoryBlockID="{name}"/></Element>'
        )
        head = struct.pack("<IIBQBI", 0x70, 14 + 2 * len(name), 0x2A, values.size, 0x2A, len(name))
        blocks += head + name.encode("utf-16-le") + values.tobytes()
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project">'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    )
    head = struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml))
    return head + xml.encode("utf-16-le") + blocks


def test_a_lif_series_has_its_own_axes_and_is_read_whole_or_not_at_all(tmp_path):
    section = np.arange(12, dtype=np.uint8).reshape(3, 4)
    (path := tmp_path / "a.lif").write_bytes(lif(before=section, after=section + 1))
    with pytest.raises(ValueError, match=r"before \(3, 4\), after \(3, 4\)"):
        bs.read(path)
    found = bs.read(path, "after")
    np.testing.assert_array_equal(found.values, section + 1)
    assert found.calibration.axes == "ZX"
    assert found.calibration.steps == {
        "X": (pytest.approx(0.5), "µm"),
        "Z": (pytest.approx(2), "µm"),
    }
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="cannot read"):
        bs.read(path, "after")
