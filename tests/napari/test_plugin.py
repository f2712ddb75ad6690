"""The plugin in napari's model of a viewer, with Qt offscreen: no OpenGL or display is needed."""

# ruff: noqa: E402
import csv
import os
import time
from pathlib import Path

import numpy as np
import pytest

import pybernstop as bs
from pybernstop.files.measurement import lookup_table
from pybernstop.inputs.preparation import Named

os.environ["QT_QPA_PLATFORM"] = "offscreen"
# Without napari, this folder would pass for it as a namespace package, hence the submodule.
components = pytest.importorskip("napari.components", reason='needs the extra "napari"')

import magicgui
import npe2
from napari.utils import notifications

from pybernstop.napari.layers import extract_counts, load_histograms, make_layer

MICRONS = {"Y": (0.5, "um"), "X": (0.25, "um")}


@pytest.fixture
def viewer(monkeypatch):
    tracebacks = []  # by default, an exception in a slot would make PyQt abort the process
    monkeypatch.setattr("sys.excepthook", lambda _, error, __: tracebacks.append(error))
    assert magicgui.use_app().native
    if "pybernstop" not in (plugins := npe2.PluginManager.instance()):
        plugins.register(npe2.PluginManifest.from_distribution("pybernstop"))
    yield components.ViewerModel()
    if tracebacks:
        raise tracebacks[0]


def open_panel(viewer, command):
    """The widget that the manifest gives. In a window, napari would list the Labels layers."""
    panel = npe2.PluginManager.instance().commands.execute(f"pybernstop.{command}", (viewer,))
    if "regions" in panel.form.asdict():
        panel.form.regions.choices = [x for x in viewer.layers if type(x).__name__ == "Labels"]
    panel.show()
    return panel


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        magicgui.use_app().process_events()
        time.sleep(0.005)


def run(panel, **values):
    panel.form.update(values)
    panel.form.run.native.click()
    wait_until(lambda: panel.form.enabled)
    return panel.report.value


def save(panel, path, monkeypatch):
    monkeypatch.setattr(magicgui.widgets, "show_file_dialog", lambda *_: str(path))
    panel.save.native.click()
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else None


def add(viewer, values, axes, steps=MICRONS, **calibration):
    found = bs.Measurement(values, None, bs.Calibration(axes, steps, **calibration))
    data, properties, _ = make_layer(found, "scan")
    return viewer.add_image(data, **properties)


def paint_halves(viewer, shape):
    labels = np.ones(shape, int)
    labels[..., shape[-1] // 2 :] = 2
    return viewer.add_labels(labels)


def test_a_channel_keeps_its_trials_background_and_scale(viewer, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    trials = rng.integers(20, 200, (2, 32, 48))
    counts, calibration = rng.binomial(trials, 0.05), bs.Calibration("CYX", MICRONS)
    bs.write(tmp_path / "scan.npz", counts, trials=trials, background=0.01, like=calibration)
    _, second = viewer.open(tmp_path / "scan.npz", plugin="pybernstop")
    second.translate = 3, 4

    report = run(open_panel(viewer, "reconstruct"), counts=second)
    expected = bs.reconstruct(counts[1], trials[1], background=0.01)
    error, image = viewer.layers[2:]
    np.testing.assert_array_equal(image.data, expected.image)
    np.testing.assert_array_equal(error.data, expected.error)
    for layer in second, image, error:
        assert (*layer.scale, *layer.translate) == (0.5, 0.25, 3, 4)
        assert (layer.axis_labels, str(layer.units[0])) == (("Y", "X"), "micrometer")
    assert "per pulse" in report
    assert str(bs.diagnose(counts[1], trials[1], background=0.01)) in report

    labels, panel = paint_halves(viewer, (32, 48)), open_panel(viewer, "measure")
    assert list(panel.form.counts.choices) == list(viewer.layers)[:2]  # but not the results
    run(panel, counts=second)
    regions = bs.measure(counts[1], labels.data, trials[1], background=0.01)
    rows = save(panel, tmp_path / "table.csv", monkeypatch)
    assert [float(row["mean"]) for row in rows] == regions.mean.tolist()
    assert [float(row["error"]) for row in rows] == regions.error.tolist()

    assert save(panel, tmp_path / "table.csv" / "inside a file.csv", monkeypatch) is None
    assert "Error: cannot write" in panel.report.value
    assert panel.table.shape[0] == 2


def test_the_sample_gives_its_lifetimes_with_no_input(viewer, tmp_path, monkeypatch):
    (counts,) = viewer.open_sample("pybernstop", "phantom")
    phantom = bs.shepp_logan(192)
    labels = viewer.add_labels((phantom == 0.2) + 2 * (phantom == 0.3))
    panel = open_panel(viewer, "lifetimes")
    assert "ns" in run(panel)
    assert np.median(viewer.layers[-1].data[phantom == 0.2]) == pytest.approx(2.5, rel=0.05)
    assert viewer.layers[-1].scale.tolist() == counts.scale.tolist() == [0.2, 0.2]
    run(panel, regions=labels)
    means = [float(row["mean"]) for row in save(panel, tmp_path / "table.csv", monkeypatch)]
    assert means == pytest.approx([2.5, 3.5], rel=0.1)


def test_a_plain_stack_of_histograms_needs_its_period(viewer):
    decay = 4 * np.exp(-np.arange(32) * (10 / 32) / 1.5)
    stack = np.random.default_rng(0).poisson(decay[:, None, None], (32, 24, 24))
    viewer.add_image(stack, scale=(1, 2, 3))
    panel = open_panel(viewer, "lifetimes")
    assert "give the period" in run(panel)
    run(panel, period=10, axis_of_bins=0)
    assert viewer.layers[-1].scale.tolist() == [2, 3]
    assert viewer.layers[-1].data.mean() == pytest.approx(1.5, rel=0.1)


def test_each_channel_has_its_own_histograms_on_any_axis(viewer):
    times, lifetimes = np.arange(32)[:, None] * 10 / 32, np.array([1.0, 2.0])
    decays = 4 * np.exp(-times / lifetimes)[..., None, None]
    histograms = np.random.default_rng(0).poisson(decays, (32, 2, 24, 24))
    layers = add(viewer, histograms, "HCYX", {"H": (312.5, "ps")})
    np.testing.assert_array_equal(layers[1].data, histograms[:, 1].sum(0))
    run(open_panel(viewer, "lifetimes"), counts=layers[1])
    assert viewer.layers[-1].data.mean() == pytest.approx(2, rel=0.1)


def test_a_movie_is_measured_frame_by_frame(viewer, tmp_path, monkeypatch):
    movie = np.random.default_rng(0).poisson(3, (3, 16, 16))
    add(viewer, movie, "TYX", MICRONS | {"T": (500, "ms")})
    paint_halves(viewer, movie.shape).data[1:] = 0
    panel = open_panel(viewer, "measure")
    run(panel)
    assert panel.table.shape[0] == 2
    run(panel, same_in_every_plane=True, gain=1)
    rows = save(panel, tmp_path / "table.csv", monkeypatch)[::2]
    assert [float(row["time"]) for row in rows] == [0, 0.5, 1]
    assert [float(row["mean"]) for row in rows] == pytest.approx(movie[..., :8].mean((1, 2)))


@pytest.mark.parametrize(
    ("steps", "join", "axes"),
    [({}, False, "YX"), ({}, True, "ZYX"), ({"Z": (1, "µm")}, False, "ZYX")],
)
def test_planes_are_joined_if_asked_or_if_their_spacing_is_known(viewer, steps, join, axes):
    stack = np.random.default_rng(0).poisson(3, (4, 16, 16))
    add(viewer, stack, "ZYX", MICRONS | steps)
    run(open_panel(viewer, "reconstruct"), join_last_three_axes=join)
    expected = bs.reconstruct(Named(stack, tuple("ZYX")), axes=tuple(axes))
    np.testing.assert_array_equal(viewer.layers[-1].data, expected.image)


def test_channels_keep_their_names_and_colours_and_any_unit_opens(viewer):
    colours, steps = (lookup_table([0, 0, 255]), lookup_table([255, 0, 0])), {"X": (2, "a.u.")}
    layers = add(
        viewer, np.ones((8, 8, 2)), "YXC", steps, channels=("DAPI", "RFP"), colours=colours
    )
    assert [layer.name for layer in layers] == ["scan DAPI", "scan RFP"]
    assert [layer.colormap.colors[-1, :3].tolist() for layer in layers] == [[0, 0, 1], [1, 0, 0]]
    assert layers[0].scale.tolist() == [1, 2]


def test_files_open_whole_or_say_why_not(viewer, tmp_path):
    np.savez(tmp_path / "two.npz", a=np.ones((4, 5)), b=np.ones((6, 7, 3)), gain=2.0)
    layers = viewer.open(tmp_path / "two.npz", plugin="pybernstop")
    assert [(layer.name, layer.ndim) for layer in layers] == [("two a", 2), ("two b", 3)]
    sdt = Path(__file__).parent.parent / "files" / "decays.sdt"
    shown = [layer.data for layer in viewer.open(sdt, plugin="pybernstop")]
    np.testing.assert_array_equal(np.squeeze(shown), bs.read(sdt, "photons").values)
    np.savez(tmp_path / "line.npz", np.ones(5))
    (tmp_path / "cut.ptu").write_bytes(b"PQTTTR")
    for name, words in ("line.npz", "it holds no image"), ("cut.ptu", "cannot read"):
        assert viewer.open(tmp_path / name, plugin="pybernstop") == []
        assert words in notifications.notification_manager.records[-1].message


def test_a_measured_ptu_file_gives_trials_and_arrival_times(viewer, measured_data):
    path = measured_data / "pulses" / "plant.ptu"
    layer, scan = viewer.open(path, plugin="pybernstop")[0], bs.read(path)
    assert layer.scale[-1] == scan.calibration.steps["X"][0]
    np.testing.assert_array_equal(extract_counts(layer).trials, scan.trials)
    assert load_histograms(layer).period == bs.read(path, "histograms").period


@pytest.mark.parametrize(
    ("command", "image", "labels", "words"),
    [
        ("reconstruct", None, None, "there are no counts"),
        ("reconstruct", np.full((8, 8), np.inf), None, "finite"),
        ("reconstruct", np.ones((40, 40, 3), np.uint8), None, "colour image"),
        ("measure", np.ones((8, 8)), None, "there are no regions"),
        ("measure", np.ones((8, 8)), np.zeros((8, 8), int), "there are no regions"),
        ("measure", np.ones((8, 8)), np.ones((8, 9), int), "labels has shape (8, 9)"),
        ("lifetimes", np.ones((8, 8)), None, "no arrival times"),
    ],
)
def test_bad_input_shows_a_message(viewer, command, image, labels, words):
    if image is not None:
        viewer.add_image(image, contrast_limits=(0, 1))
    if labels is not None:
        viewer.add_labels(labels)
    before, report = len(viewer.layers), run(open_panel(viewer, command))
    assert report.startswith("Error: ")
    assert words in report
    assert len(viewer.layers) == before


def test_a_warning_is_shown_once_in_every_run(viewer):
    counts = np.random.default_rng(0).poisson(20, (64, 64)).astype(np.uint16)
    counts[20:23, 30] = 65535  # the ceiling of the counter
    viewer.add_image(counts)
    with pytest.warns(bs.DataWarning) as expected:
        bs.reconstruct(counts)
    panel = open_panel(viewer, "reconstruct")
    for _ in range(2):
        assert run(panel).count(f"Warning: {expected[0].message}") == 1


def test_long_work_shows_progress_and_can_be_cancelled(viewer):
    layer = viewer.add_image(np.random.default_rng(0).poisson(2, (500, 32, 32)))
    panel = open_panel(viewer, "reconstruct")
    panel.form.run.native.click()
    wait_until(lambda: panel.bar.value > 0)
    assert panel.bar.max == 500
    panel.cancel.native.click()
    wait_until(lambda: panel.form.enabled)
    assert (panel.report.value, len(viewer.layers)) == ("Cancelled.", 1)
    assert panel.bar.value < 400
    layer.data = layer.data[:2]
    run(panel)
    assert len(viewer.layers) == 3
