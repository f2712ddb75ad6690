import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import pybernstop as bs
from pybernstop import plots
from pybernstop.cli.loading import (
    Source,
)

TIMES = np.arange(64)
DECAYS = np.random.default_rng(0).poisson(50 * np.exp(-TIMES / 10), (12, 14, 64))
ECHOES = np.random.default_rng(0).poisson(np.exp(-((TIMES - 40) ** 2) / 8) + 0.02, (12, 14, 64))


def test_lifetime_writes_what_the_library_gives(run):
    np.save("decays.npy", DECAYS)
    assert "give --period" in run("lifetime decays.npy -o tau.tif", status=1).output
    summary = run.json(
        "lifetime decays.npy --period 12.8 -o tau.tif --plot tau.png "
        "--intensity n.npy --real g.npy --imag s.npy"
    )
    found = bs.lifetime(DECAYS, period=12.8)
    assert summary["lifetime"]["median"] == pytest.approx(2, rel=0.03)
    assert_allclose(bs.read("tau.tif").values, found.lifetime, rtol=1e-6)
    for name, expected in {"n": found.intensity, "g": found.real, "s": found.imag}.items():
        assert_allclose(np.load(f"{name}.npy"), expected)


def test_a_stack_with_time_first_keeps_its_pixel_size(run):
    steps = {"X": (0.25, "µm"), "Y": (0.25, "µm")}
    bs.write("stack.tif", np.moveaxis(DECAYS, -1, 0), like=bs.Calibration("TYX", steps))
    assert "--axis" in run("lifetime stack.tif --period 12.8 -o tau.tif --plot tau.png").stderr
    run("lifetime stack.tif --period 12.8 --axis 0 -o tau.tif")
    tau = bs.read("tau.tif")
    assert tau.calibration == bs.Calibration("YX", steps)
    assert_allclose(tau.values.mean(), 2, rtol=0.03)


def test_depth_is_in_bins_or_metres(run):
    np.save("echoes.npy", ECHOES)
    np.savetxt("pulse.csv", np.exp(-(np.arange(-8, 9) ** 2) / 8))
    assert "give --pulse" in run("depth echoes.npy -o d.npy", status=2).output
    assert run.json("depth echoes.npy --pulse 2 -o d.npy --plot d.png")["unit"] == "bins"
    assert_allclose(np.load("d.npy"), 40, atol=0.3)
    run("depth echoes.npy --pulse pulse.csv --bin-width 0.01 -o d.npy --signal s.npy")
    assert_allclose(np.load("d.npy"), 0.4, atol=0.003)
    assert_allclose(np.load("s.npy").mean(), 5, rtol=0.1)


@pytest.mark.parametrize("command", ["lifetime --period 10", "depth --pulse 2"])
@pytest.mark.parametrize("shape", [(64,), (5, 64), (2, 6, 7, 64)])
def test_empty_histograms_warn_and_still_plot(run, command, shape):
    np.save("empty.npy", np.zeros(shape, np.uint8))
    summary = run.json(f"{command} empty.npy -o out.npy --plot out.png")
    assert summary["found"] == 0
    assert "show no" in summary["warnings"][0]


def test_a_ptu_file_needs_no_option(run, measured_data):
    summary = run.json(f"lifetime {measured_data.as_posix()}/pulses/plant.ptu -o tau.tif")
    assert summary["found"] == 1
    assert 0.3 < summary["lifetime"]["5%"] < 1 < 2 < summary["lifetime"]["95%"] < 3
    assert bs.read("tau.tif").calibration.steps.keys() == {"X", "Y"}


def test_the_lifetime_plot_is_hue_over_intensity_beside_calibrated_phasors():
    counts = np.stack([0 * DECAYS, DECAYS * (np.arange(14) < 7)[:, None]])
    image, phasors = plots.plot_lifetime(
        bs.lifetime(np.roll(counts, 20, -1), period=12.8), axs=Figure().subplots(1, 2)
    )
    brightness = image.images[0].get_alpha()
    assert brightness[:, :6].min() > 0.9
    assert brightness[:, 9:].max() < 0.1
    mesh = phasors.collections[0]
    peak = np.unravel_index(mesh.get_array().argmax(), mesh.get_array().shape)
    assert_allclose(mesh.get_coordinates()[peak], [0.509, 0.5], atol=0.02)


def test_the_table_has_a_row_for_each_region_of_each_frame(run):
    frames = np.random.default_rng(0).poisson(
        50 * np.exp(-TIMES / np.reshape([10, 5], (2, 1, 1, 1))), (2, 12, 14, 64)
    )
    np.save("movie.npy", frames)
    np.save("cells.npy", np.broadcast_to(np.arange(14) // 5, (12, 14)))
    command = "lifetime movie.npy --period 12.8 -o tau.npy --table cells.csv"
    assert "give --labels" in run(command, status=2).output
    run(f"{command} --labels cells.npy --error error.npy")
    table = np.genfromtxt("cells.csv", delimiter=",", names=True)
    assert table[["index0", "label"]].tolist() == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert_allclose(table["mean"], [2, 2, 1, 1], rtol=0.04)
    assert np.all((table["lower"] < table["mean"]) & (table["mean"] < table["upper"]))
    assert_allclose(np.load("error.npy"), bs.lifetime(frames, period=12.8).error)


def test_a_response_with_finer_bins_is_brought_to_those_of_the_image(run, monkeypatch):
    fine = np.arange(512) / 8
    pulse = np.exp(-((fine - 8) ** 2)) + 0.1 * np.exp(-(fine - 8) / 3) * (fine > 8)
    decay = np.fft.irfft(np.fft.rfft(pulse) * np.fft.rfft(np.exp(-fine / 5)))
    np.save("scan.npy", np.random.default_rng(0).poisson(decay.reshape(64, 8).sum(1), (9, 9, 64)))
    np.save("pulse.npy", np.tile(pulse, (2, 2, 1)))

    def read_with_bin_width(source):
        found, steps = (
            bs.read(source.path),
            {"H": (0.2 if "scan" in source.path.name else 0.025, "ns")},
        )
        return bs.Measurement(found.values, None, bs.Calibration("YXH", steps))

    monkeypatch.setattr(Source, "read", read_with_bin_width)
    summary = run.json("lifetime scan.npy --response pulse.npy -o tau.npy")
    assert summary["lifetime"]["median"] == pytest.approx(1, rel=0.04)


def test_trials_come_from_the_file_unless_they_are_given(run):
    np.savez("echoes.npz", counts=ECHOES, trials=np.full((12, 14), 500))
    assert run.json("depth echoes.npz --pulse 2 -o d.npy")["signal"] == pytest.approx(0.01, rel=0.1)
    summary = run.json("depth echoes.npz --pulse 2 --trials 5000 -o d.npy --error e.npy")
    assert summary["signal"] == pytest.approx(0.001, rel=0.1)
    assert np.load("e.npy").max() < 1


def test_plots_find_the_image_of_an_xarray_whose_channels_come_last():
    def with_channels(counts):
        return xr.DataArray(np.stack([counts] * 3, 2), dims=("y", "x", "c", "h"))

    decays = bs.lifetime(with_channels(DECAYS), period=12.8)
    echoes = bs.depth(with_channels(ECHOES), pulse=2)
    for plot, result in (plots.plot_lifetime, decays), (plots.plot_depth, echoes):
        assert result.error.dims == ("y", "x", "c")
        image = plot(result, axs=Figure().subplots(1, 2))[0].images[0]
        assert image.get_array().shape == (12, 14)
