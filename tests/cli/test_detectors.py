import numpy as np
import pytest

import pybernstop as bs


def test_measure_prints_and_writes_what_the_library_gives(run):
    labels = np.select([np.load("scene.npy") > 0.1, np.load("scene.npy") < 0.03], [1, 3])
    np.save("labels.npy", labels)
    regions = bs.measure(np.load("counts.npy"), labels, 50)
    printed = run("measure counts.npy labels.npy --trials 50 --level 0.9 -o t.csv --plot t.png")
    table = np.genfromtxt("t.csv", delimiter=",", names=True)
    assert table["label"].tolist() == [1, 3]
    assert np.array_equal(table["mean"], regions.mean[::2])
    assert np.array_equal(table["upper"], regions.interval(0.9)[1][::2])
    assert f"{regions.error[0]:.6g}" in printed.stdout
    np.save("stack.npy", [np.load("counts.npy")] * 2)
    found = run.json("measure stack.npy labels.npy --gain 2 --plot t.png")
    assert (found["index0"], found["noise"][0]["gain"]) == ([0, 0, 1, 1], 2)


@pytest.mark.parametrize("options", ["", "--gain 16", "--gain gain.npy --read 0"])
def test_reconstruct_reports_the_gain(run, options):
    np.save("frame.npy", 16 * np.load("counts.npy"))
    np.save("gain.npy", np.full((24, 22), 16))
    assert "gain 16" in run(f"reconstruct frame.npy {options} -o x.npy --plot x.png").stdout
    plain = bs.reconstruct(np.load("counts.npy")).image
    np.testing.assert_allclose(np.load("x.npy"), 16 * plain, 1e-5)


def camera_frames():
    rng = np.random.default_rng(0)
    photons = rng.poisson(np.linspace(1, 30, 64), (4, 64, 64))
    return np.rint(100 + 2.2 * photons + rng.normal(0, 3, photons.shape))


def test_diagnose_prints_the_options_to_give_and_writes_the_mask(run):
    frames = camera_frames() * (np.arange(64) != 20)
    np.save("frames.npy", frames)
    printed = run("diagnose frames.npy -o mask.npy --plot d.png").stdout
    assert np.array_equal(np.load("mask.npy"), frames == 0)
    flags = printed.split("give ")[-1].splitlines()[0]
    told = run.json(f"reconstruct frames.npy {flags} --mask mask.npy -o x.npy")["noise"][0]
    assert told == pytest.approx(run.json("diagnose frames.npy")["noise"], 1e-5)
    assert told == pytest.approx(bs.diagnose(frames).noise.summary(), 1e-5)


def test_photons_takes_the_gain_and_the_offset_out_of_the_result(run):
    np.save("frame.npy", camera_frames()[0])
    np.save("labels.npy", np.ones((64, 64), int))
    camera = "--gain 2.2 --offset 100 --read 3 --photons"
    assert "in photons" in run(f"reconstruct frame.npy {camera} -o x.npy").stdout
    assert np.load("x.npy").mean() == pytest.approx(15.5, 0.02)
    table = run.json(f"measure frame.npy labels.npy {camera} --exposure 2 --background 2.2")
    assert table["mean"] == pytest.approx([14.5 / 2], 0.02)
    assert "--offset" in run("measure frame.npy labels.npy --gain 2.2 --photons", 1).stderr
