import struct

import numpy as np
import ptufile
import pytest
from memory import traced

import pybernstop as bs
from pybernstop.files import ptu
from pybernstop.files.raster import Raster

DWELL, ROWS, COLUMNS = 20, 4, 6
START, STOP, FRAME = 1, 2, 4


def record(time, channel=None, marker=0):
    """A HydraHarp T3 record of a photon or a marker."""
    return (channel << 25 if channel is not None else 1 << 31 | marker << 25) | time % 1024


def save(path, photons, *, lines=slice(None), **tags):
    """Write `photons`, of shape (frames, rows, columns, pulses, channels), as a scan would."""
    events, clock = [], 100
    for frame in photons:
        for row, line in enumerate(frame):
            line = line[::-1] if row % 2 and tags.get("ImgHdr_BiDirect") else line
            line = line.reshape(COLUMNS * DWELL, -1)
            found = [(clock, None, START)]
            for pulse, channel in np.argwhere(line):
                found += [(clock + pulse, channel, 0)] * line[pulse, channel]
            clock += len(line)
            found += [(clock, None, STOP), (clock + 3, 0, 0)]  # a photon during the retrace
            events.append(found + [(clock + 5, None, FRAME)] * (row == ROWS - 1))
            clock += 37
    records, wraps = [], 0
    for time, channel, marker in (event for line in events[lines] for event in line):
        records += [record(1, marker=63)] * (time // 1024 - wraps) + [record(time, channel, marker)]
        wraps = time // 1024
    tags = {
        "Measurement_Mode": 3,
        "Measurement_SubMode": 3,
        "MeasDesc_GlobalResolution": 1e-7,
        "MeasDesc_Resolution": 1e-11,
        "TTResultFormat_TTTRRecType": 0x01010304,
        "TTResultFormat_BitsPerRecord": 32,
        "TTResult_NumberOfRecords": len(records),
        "ImgHdr_Dimensions": 3,
        "ImgHdr_PixX": COLUMNS,
        "ImgHdr_PixY": ROWS,
        "ImgHdr_PixResol": 0.5,
        "ImgHdr_TimePerPixel": DWELL * 1e-4,
        "ImgHdr_LineStart": 1,
        "ImgHdr_LineStop": 2,
        "ImgHdr_Frame": 3,
        **tags,
    }
    content = b"PQTTTR\0\x001.0.00\0\0"
    for name, value in tags.items():
        code, kind = (0x20000008, "d") if isinstance(value, float) else (0x10000008, "q")
        content += struct.pack(f"<32siI{kind}", name.encode(), -1, code, value)
    content += struct.pack("<32siIq", b"Header_End", -1, 0xFFFF0008, 0)
    path.write_bytes(content + np.array(records, "<u4").tobytes())
    return path


def light(frames=3, channels=1):
    return np.random.default_rng(0).poisson(0.3, (frames, ROWS, COLUMNS, DWELL, channels))


def pulses_of(photons):
    return (photons > 0).transpose(0, 3, 4, 1, 2).reshape(-1, photons.shape[-1], ROWS, COLUMNS)


@pytest.mark.parametrize("bidirectional", [0, 1])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("chunk", [7, 2**19])
def test_every_pulse_is_recovered(tmp_path, monkeypatch, chunk, channels, bidirectional):
    monkeypatch.setattr(ptu, "_CHUNK", chunk)
    photons = light(channels=channels)
    path = save(tmp_path / "a.ptu", photons, ImgHdr_BiDirect=bidirectional)
    frames = pulses_of(photons).squeeze()
    np.testing.assert_array_equal(bs.read_pulses(path).values, frames, strict=True)
    np.testing.assert_array_equal(bs.read_pulses(path, max_pulses=25).values, frames[:25])
    scan = bs.read(path)
    np.testing.assert_array_equal(scan.values, frames.sum(axis=0))
    assert (scan.trials == 3 * DWELL).all()
    assert scan.calibration == bs.Calibration(
        "CYX"[2 - channels :], dict.fromkeys("XY", (0.5, "µm"))
    )
    by_frame = np.moveaxis(photons.sum(axis=3), -1, 1).squeeze()
    np.testing.assert_array_equal(bs.read(path, "photons_by_frame").values, by_frame)
    np.testing.assert_array_equal(bs.read(path, "photons").values, by_frame.sum(axis=0))


@pytest.mark.parametrize(("frames", "planes"), [(1, 1), (3, 1), (4, 2)])
def test_frames_have_their_interval_and_pulses_do_not(tmp_path, frames, planes):
    stack = {"ImgHdr_Dimensions": 4, "ImgHdr_PixZ": planes} if planes > 1 else {}
    path = save(tmp_path / "a.ptu", light(frames), **stack)
    pulses = planes * ROWS * (COLUMNS * DWELL + 37) - 37 * (frames == 1)  # 37 for each retrace
    step = bs.read(path, "photons_by_frame").calibration.steps["T"]
    assert step == (pytest.approx(pulses * 1e-7), "s")
    assert "T" not in bs.read_pulses(path).calibration.steps


def test_histograms_have_the_trials_of_their_frames_if_no_pulse_gave_two_photons(tmp_path):
    path = save(tmp_path / "a.ptu", light().clip(0, 1), lines=slice(-1))
    np.testing.assert_array_equal(bs.read(path, "histograms").trials, np.full((4, 6), 2 * DWELL))
    assert bs.read(save(tmp_path / "b.ptu", light()), "histograms").trials is None


def test_a_scan_that_starts_and_stops_in_mid_frame_has_the_right_trials(tmp_path):
    photons = light()
    path = save(tmp_path / "a.ptu", photons, lines=slice(2, -1))
    frames, scan = pulses_of(photons)[DWELL:, 0], bs.read(path)
    assert scan.trials[:, 0].tolist() == [40, 40, 40, 20]
    frames[DWELL:, -1] = False
    np.testing.assert_array_equal(scan.values, frames.sum(axis=0))
    np.testing.assert_array_equal(bs.read_pulses(path).values, frames[:DWELL])


def test_a_line_that_is_no_multiple_of_its_pixels_loses_no_pulse(tmp_path):
    photons = light(frames=1)
    scan = bs.read(save(tmp_path / "a.ptu", photons, ImgHdr_PixX=7))
    assert set(scan.trials.flat) == {17, 18}
    assert (scan.trials.sum(), scan.values.sum()) == (photons.size, np.count_nonzero(photons))


@pytest.mark.parametrize(
    "tags",
    [
        {"ImgHdr_TimePerPixel": 0.9 * DWELL * 1e-4},
        {"ImgHdr_TimePerPixel": 1.1 * DWELL * 1e-4},
        {"ImgHdr_PixY": ROWS - 1},
        {"ImgHdr_PixY": 1},
        {"ImgHdr_Frame": 4},  # no marker parts the frames, so the header's height must
    ],
)
def test_the_markers_say_how_long_lines_and_frames_are(tmp_path, tags):
    path, photons = save(tmp_path / "a.ptu", light(), **tags), light()[..., 0]
    np.testing.assert_array_equal(bs.read(path).values, (photons > 0).sum(axis=(0, 3)))
    np.testing.assert_array_equal(bs.read(path, "photons_by_frame").values, photons.sum(axis=3))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_lines_of_unequal_length_give_each_pulse_to_one_pixel(bidirectional):
    starts, spans = 200 * np.arange(8), np.array([100, 103, 98, 100, 101, 100, 97, 100])
    stops = np.delete(starts + spans, 5)  # one marker is lost
    raster = Raster((starts, stops, np.array([790])), (1, 4, 7), bidirectional, 0)
    places, received = raster.place(np.arange(1600)), np.zeros((4, 7), int)
    np.add.at(received, (places.row, places.column), 1)
    np.testing.assert_array_equal(raster.trials(), received)
    np.testing.assert_array_equal(np.bincount(places.line), spans)
    first = np.diff(7 * places.line + places.column, prepend=-1) != 0
    np.testing.assert_array_equal(places.pulse == 0, first)


def test_photons_are_those_of_the_complete_frames(tmp_path):
    path = save(tmp_path / "a.ptu", light(), lines=slice(2, -1))
    np.testing.assert_array_equal(bs.read(path, "photons").values, light()[1].sum(axis=(2, 3)))


def test_the_planes_of_a_stack_stay_apart(tmp_path):
    tags = {"ImgHdr_Dimensions": 4, "ImgHdr_PixZ": 3, "ImgHdr_PixResolZ": 2.0, "ImgHdr_BiDirect": 1}
    scan = bs.read(save(tmp_path / "a.ptu", light(frames=6), **tags))
    volumes = light(frames=6).reshape(2, 3, ROWS, COLUMNS, DWELL) > 0
    np.testing.assert_array_equal(scan.values, volumes.sum(axis=(0, -1)))
    assert (scan.trials == 2 * DWELL).all()
    assert (scan.calibration.axes, scan.calibration.steps["Z"]) == ("ZYX", (2, "µm"))


def test_a_sinusoidal_scan_is_straightened_as_ptufile_does(tmp_path):
    path = save(tmp_path / "a.ptu", light(), ImgHdr_SinCorrection=80)
    expected = ptufile.imread(path, frame=-1, dtime=-1).squeeze()
    np.testing.assert_array_equal(bs.read(path).values, expected)


@pytest.mark.parametrize(("native", "joined"), [(100, 1), (256, 1), (1000, 4), (12500, 50)])
def test_histograms_are_one_period_of_few_bins(tmp_path, native, joined):
    delays = np.random.default_rng(0).poisson(40 / native, (2, 3, 4, 2, native)).astype(np.uint8)
    ptufile.imwrite(tmp_path / "a.ptu", delays, 12.5e-9, 12.5e-9 / native, 1e-5)
    found = bs.read(tmp_path / "a.ptu", "histograms")
    expected = delays.sum(axis=0).reshape(3, 4, 2, -1, joined).sum(axis=-1)
    np.testing.assert_array_equal(found.values, np.moveaxis(expected, 2, 0))
    assert (found.calibration.axes, found.period) == ("CYXH", pytest.approx(12.5))
    assert found.calibration.steps["H"] == (pytest.approx(12.5 * joined / native), "ns")


def test_the_measured_histograms_take_little_memory(measured_data):
    with traced() as memory:
        found = bs.read(measured_data / "pulses/plant.ptu", "histograms")
    assert (found.values.shape, found.values.sum()) == ((500, 500, 250), 1_585_548)
    assert (round(found.period, 3), memory.peak < 250e6) == (25, True)


def made_up(kind):
    totals = np.random.default_rng(0).poisson(4, (3, ROWS, COLUMNS, 1, 1))
    pulse = np.arange(DWELL)[:, None]
    return (pulse == 10) * totals if kind == "one pulse" else (pulse < totals) * 1


@pytest.mark.parametrize(
    ("photons", "tags", "cause"),
    [
        (made_up("one pulse"), {}, "cannot be real: .* share a pulse"),
        (made_up("first pulses"), {}, "cannot be real: photons crowd"),
        (light(), {"ImgHdr_SinCorrection": 80}, "steady dwell"),
    ],
)
def test_unknown_pulses_give_photons_without_trials_or_replay(tmp_path, photons, tags, cause):
    path = save(tmp_path / "a.ptu", photons, **tags)
    with pytest.raises(ValueError, match=cause):
        bs.read_pulses(path)
    assert (bs.read(path).values.sum(), bs.read(path).trials) == (photons.sum(), None)


def test_a_file_from_another_writer_gives_its_photons(tmp_path):
    histogram = np.random.default_rng(0).poisson(1, (9, 8, 4)).astype(np.uint8)
    ptufile.imwrite(tmp_path / "a.ptu", histogram, 1e-8, 1e-10, 1e-6)
    np.testing.assert_array_equal(bs.read(tmp_path / "a.ptu").values, histogram.sum(axis=-1))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"TTResult_NumberOfRecords": 10**12}, "truncated"),
        ({"ImgHdr_PixX": 10**6, "ImgHdr_PixY": 10**6}, "more than the limit"),
        ({"ImgHdr_PixY": 10**6}, "limit of 16,384 a side"),
        ({"ImgHdr_Frame": 2**40}, "header is damaged"),
        ({"Measurement_Mode": 2}, "not a T3 image"),
        ({"ImgHdr_LineStart": 4}, "no complete line"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(tmp_path, tags, cause):
    with pytest.raises(ValueError, match=cause):
        bs.read(save(tmp_path / "a.ptu", light(), **tags))


def test_the_measured_scan_is_its_decoded_record(measured_data):
    with traced() as memory:
        scan = bs.read(measured_data / "pulses/plant.ptu")
    assert memory.peak < 100e6
    with np.load(measured_data / "pulses/plant.npz") as decoded:
        np.testing.assert_array_equal(scan.values, decoded["k"])
        frames = bs.read_pulses(measured_data / "pulses/plant.ptu").values
        np.testing.assert_array_equal(np.packbits(frames, axis=0), decoded["bits"])
    assert (scan.trials == 200).all()


def test_the_measured_file_with_made_up_pulses_is_not_replayed(measured_data):
    with pytest.raises(ValueError, match="cannot be real: 94%"):
        bs.read_pulses(measured_data / "formats/Example_PTU_PicoHarp.ptu")
