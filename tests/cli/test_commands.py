"""Each command gives what the library gives."""

import inspect
import json
import math
import re
import shlex
from pathlib import Path

import click
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import pybernstop as bs
from pybernstop.cli import main
from pybernstop.cli.loading import (
    gather_noise,
)


@pytest.mark.parametrize("name", ["design", "plan", "simulate", "simulate-counts", "reconstruct"])
def test_every_option_of_the_library_is_offered_with_its_default(name):
    parameters = inspect.signature(getattr(bs, name.replace("-", "_"))).parameters.values()
    offered = {parameter.name: parameter.default for parameter in main.commands[name].params}
    if "gain" in offered:  # the parameters of a Noise stand for it
        offered["noise"] = gather_noise(offered)["noise"]
    for wanted in parameters:
        if wanted.kind is wanted.KEYWORD_ONLY and wanted.name not in ("progress", "callback"):
            default = offered[wanted.name]
            assert default == wanted.default or (wanted.name == "rng" and callable(default))


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_examples_whose_options_exist(run, name):
    text = run(f"{name} --help").stdout.replace("\\\n", "")
    examples = re.findall(r"^ +pybernstop (.*)", text, re.MULTILINE)
    assert examples
    for command, *words in map(shlex.split, examples):
        parameters = main.commands[command].get_params(click.Context(main))
        known = {flag for option in parameters for flag in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= known


def test_design_with_every_limit(run):
    limits = {"background": 1e-3, "detection_cost": 2, "min_trials": 5, "max_trials": 63}
    limits |= {"check_every": 4, "latency": 3, "loss": "log", "method": "threshold"}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits.items())
    summary = run.json(
        f"design --prior 2 30 --budget 30 {flags} --scene scene.npy --no-randomize -o new.json"
    )
    rule = bs.design(bs.Beta(2, 30), 30, scene=np.load("scene.npy"), randomize=False, **limits)
    assert bs.Rule.load("new.json") == rule
    assert (summary["expected_trials"], summary["mse"]) == (rule.expected_trials(), rule.mse())


def test_design_fits_its_prior_to_a_pilot(run):
    run("design --pilot counts.npy --trials 50 --budget 20 -o new.json")
    assert bs.Rule.load("new.json").prior == bs.fit_prior(np.load("counts.npy"), 50)


@pytest.mark.parametrize("name", ["rule.h", "rule.csv"])
def test_export(run, name):
    run(f"export rule.json -o {name}")
    exported = Path(name).read_text()
    bs.Rule.load("rule.json").export(name)
    assert exported == Path(name).read_text()


def test_simulate_feeds_reconstruct_and_the_pixel_size_survives(run):
    calibration = bs.Calibration("YX", dict.fromkeys("XY", (0.25, "µm")))
    bs.write("scene.tif", np.load("scene.npy"), like=calibration)
    run("simulate rule.json scene.tif --rng 3 -o run.npz")
    run("reconstruct run.npz -o image.tif")
    counts, trials = bs.simulate(bs.Rule.load("rule.json"), tifffile.imread("scene.tif"), rng=3)
    expected = bs.reconstruct(counts, trials).image.astype(np.float32)
    assert_array_equal(tifffile.imread("image.tif"), expected, strict=True)
    assert bs.read("image.tif").calibration == calibration


def test_simulate_counts(run):
    run("simulate-counts scene.npy --exposure 40 --dispersion 3 --rng 1 -o drawn.tif")
    expected = bs.simulate_counts(np.load("scene.npy"), exposure=40, dispersion=3, rng=1)
    assert_array_equal(tifffile.imread("drawn.tif"), expected)


def test_replay_says_once_that_pulses_ran_out(run):
    np.save("frames.npy", frames := np.random.default_rng(0).random((15, 6, 7)) < 0.2)
    result = run("replay rule.json frames.npy --rng 0 -o run.npz")
    with pytest.warns(bs.OutOfPulsesWarning) as caught:
        expected = bs.replay(bs.Rule.load("rule.json"), frames, rng=0)
    assert result.stderr == f"warning: {caught[0].message}\n"
    assert_array_equal([bs.read("run.npz").values, bs.read("run.npz").trials], expected)


def test_reconstruct_takes_named_arrays_from_one_file(run):
    counts, psf = np.load("counts.npy"), np.outer([1, 2, 1], [1, 2, 1])
    model = {"psf": psf, "mask": counts > 15, "exposure": np.linspace(1, 2, counts.shape[1])}
    np.savez("all.npz", y=counts, **model)
    flags = " ".join(f"--{name} all.npz:{name}" for name in model)
    summary = run.json(
        f"reconstruct all.npz:y {flags} --background 0.1 --dispersion inf --method tv --weight 0.3 "
        "-o image.npy"
    )
    result = bs.reconstruct(
        counts, method="tv", weight=0.3, background=0.1, dispersion=math.inf, **model
    )
    assert_array_equal(np.load("image.npy"), result.image)
    assert summary["objective"] == result.objective


def test_reconstruct_with_an_operator(run):
    operator = np.random.default_rng(0).random((30, 12))
    np.save("operator.npy", operator)
    np.savetxt("sums.txt", sums := np.random.default_rng(1).poisson(30, 30))
    run(
        "reconstruct sums.txt --operator operator.npy --shape 3,4 --method tv --weight 1 "
        "--dispersion inf -o x.npy --plot x.png"
    )
    options = {"shape": (3, 4), "method": "tv", "weight": 1, "dispersion": math.inf}
    assert_array_equal(np.load("x.npy"), bs.reconstruct(sums, operator=operator, **options).image)


def test_the_signal_is_where_the_file_says_and_axes_of_length_one_stay(run):
    counts = np.load("counts.npy")
    stack = np.stack([counts, 0 * counts], axis=-1)[None]
    tifffile.imwrite("stack.tif", stack, photometric="minisblack", metadata={"axes": "TYXC"})
    run("reconstruct stack.tif --method tv --weight 1 -o x.tif --plot x.png")
    expected = bs.reconstruct(stack, method="tv", weight=1, axes=(1, 2)).image
    assert_array_equal(bs.read("x.tif").values, expected.astype(np.float32), strict=True)


def test_a_solve_that_stops_early_says_so_everywhere(run):
    result = run("reconstruct counts.npy --method tv --weight 1 --tol 1e-12 --max-iter 2 -o x.npy")
    assert "NOT converged" in result.stdout
    assert re.fullmatch(r"warning: .*max_iter.*\n", result.stderr)
    record = json.loads(Path("x.npy.settings.json").read_text())["result"]
    assert (record["converged"], len(record["warnings"])) == (False, 1)


def test_plan_reads_what_simulate_wrote(run):
    run("simulate rule.json scene.npy --rng 0 -o run.npz")
    result = run("plan run.npz --budget 30 -o plan.json --plot plan.png")
    pilot = bs.read("run.npz")
    forecast = bs.plan(pilot.values, pilot.trials, budget=30)
    assert forecast.verdict in result.stdout
    assert f"{forecast.gains['scan']:+.2f} ±" in result.stdout
    assert json.loads(Path("plan.json").read_text())["gains"]["scan"] == forecast.gains["scan"]


def test_demo_measures_gains_at_equal_pulses(run):
    summary = run.json("demo -o new/folder --size 48 --method tv")
    spent, errors = summary["trials"], summary["errors"]
    assert list(spent) == ["fixed", "optimal", "scan"]
    assert max(spent.values()) < 1.01 * min(spent.values())
    for name in "optimal", "scan":
        gain = summary["gains"][name]
        assert 0 < gain == pytest.approx(10 * math.log10(errors["fixed"] / errors[name]))
    with Image.open("new/folder/demo.png") as figure:
        assert figure.width > 1000


@pytest.mark.parametrize(
    ("line", "name", "start"),
    [
        ("design --prior 1 9 --budget 9 -o new.json", "a.pdf", b"%PDF"),
        ("simulate rule.json scene.npy -o run.npz", "a.svg", b"<?xml"),
        ("reconstruct counts.npy --trials 50 --method tv -o x.npz", "a.PNG", b"\x89PNG"),
    ],
)
def test_plots_have_the_format_of_their_name(run, line, name, start):
    assert not run(f"{line} --plot {name}").stderr
    assert Path(name).read_bytes().startswith(start)


def test_a_ptu_file_replays_like_its_decoded_record(run, measured_data):
    bs.design(bs.Beta(1, 30), 24, max_trials=200).save("rule.json")
    for suffix in "ptu", "npz":
        frames = str(measured_data / f"pulses/plant.{suffix}")
        run(["replay", "rule.json", frames, "--rng", "0", "-o", f"{suffix}.npz"])
    first, second = bs.read("ptu.npz"), bs.read("npz.npz")
    assert_array_equal([first.values, first.trials], [second.values, second.trials])
    assert first.calibration.axes == "YX"
    assert first.calibration.steps["X"] == (pytest.approx(0.25), "µm")


@pytest.mark.parametrize(
    ("file", "axes", "size", "mean"),
    [("pulses/plant.ptu", "YX", 0.25, 0.0317), ("cells/cells.tif", "TYX", 0.36, 8.57)],
)
def test_measured_files_become_calibrated_images(run, measured_data, file, axes, size, mean):
    # The quickest method: the choice of method has tests of its own.
    quick = ["--method", "log-tv", "--weight", "1", "--tol", "1e-2"]
    run(["reconstruct", str(measured_data / file), "-o", "x.tif", *quick])
    with tifffile.TiffFile("x.tif") as result:
        assert (result.is_imagej, result.series[0].axes) == (True, axes)
        assert 1 / result.pages[0].resolution[0] == pytest.approx(size, rel=1e-3)
        assert result.asarray().mean() == pytest.approx(mean, rel=0.01)


def test_reconstruct_writes_the_error_beside_the_image(run):
    run("reconstruct counts.npy --trials 50 -o image.npy --error error.tif --plot image.png")
    expected = bs.reconstruct(np.load("counts.npy"), 50)
    assert_array_equal(np.load("image.npy"), expected.image)
    assert_array_equal(tifffile.imread("error.tif"), expected.error.astype("f4"))


def test_an_error_that_the_method_does_not_give_is_refused_first(run):
    outcome = run("reconstruct counts.npy --method tv -o image.npy --error error.npy", 1)
    assert "--error needs the method auto or learned" in outcome.stderr
    assert not Path("image.npy").exists()
