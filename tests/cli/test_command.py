"""What all commands share: errors, guarded outputs, the record, Ctrl-C and a quick start."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from links import symlink_or_skip
from PIL import Image

import pybernstop as bs
from pybernstop.cli import main

QUICK = "--method tv --weight 1"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("reconstruct counts.npy", 2, "Missing option '-o'"),
        ("reconstruct gone.tif -o x.tif", 2, "no file gone.tif"),
        ("reconstruct counts.npy --trials many -o x.tif", 2, "no file many"),
        ("reconstruct counts.npy --weight big -o x.tif", 2, "neither a number nor auto"),
        ("reconstruct counts.npy --axes 1.5 -o x.tif", 2, "such as 1,2"),
        ("reconstruct counts.npy --axes y -o x.tif", 1, "does not name its axes"),
        ("reconstruct counts.npy scene.npy -o x.tif", 2, "need a folder"),
        ("reconstruct counts.npy counts.npy -o new/", 1, "would share the output"),
        ("reconstruct foreign.tif counts.npy -o .", 1, "would replace the input"),
        ("reconstruct counts.npy --method best -o x.tif", 1, "method must be one of"),
        ("reconstruct counts.npy --trials 1 -o x.tif", 1, "at most trials, but counts["),
        ("reconstruct scene.npy --method tv -o x.tif", 1, "--gain), but counts[0, 0] is 0.02"),
        ("reconstruct cut.npy -o x.tif", 1, "cannot read cut.npy"),
        ("reconstruct foreign.tif -o x.tif", 1, "cannot read foreign.tif"),
        ("reconstruct colour.png -o x.tif", 1, "colour image"),
        ("reconstruct two.npz -o x.tif", 1, "as in two.npz:dark"),
        ("reconstruct counts.npy -o x.jpg", 1, "must end in .tif"),
        ("reconstruct counts.npy -o gone/x.tif", 1, "does not exist"),
        ("reconstruct counts.npy -o folder.tif", 1, "is not a file"),
        ("reconstruct counts.npy -o x.tif --plot x.gif", 1, "must end in .png"),
        ("simulate rule.json scene.npy -o x.tif", 1, "must end in .npz"),
        ("simulate edited.json scene.npy -o x.npz", 1, "not a valid rule file"),
        ("replay rule.json counts.npy -o x.npz", 1, "frames must be 0 or 1"),
        ("design --budget 9 -o x.json", 2, "either --prior"),
        ("design --prior 1 9 --budget 1e15 -o x.json", 1, "budget must be"),
        ("design --prior 1 9 --budget 20 --max-trials 9 -o x.json", 1, "cannot be spent"),
        ("plan counts.npy", 1, "give --trials"),
        ("demo -o x --size 100000", 2, "--size"),
        ("frobnicate", 2, "No such command"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(run, line, status, cause):
    Path("cut.npy").write_bytes(Path("counts.npy").read_bytes()[:500])
    Path("foreign.tif").write_text("not\nan image")
    Path("edited.json").write_text(Path("rule.json").read_text().replace("[0,", "[-7,"))
    Path("x.tif").write_text("an earlier result")
    Path("folder.tif").mkdir()
    Image.new("RGB", (4, 4)).save("colour.png")
    np.savez("two.npz", dark=[1], lit=[2])
    before, result = contents(), run(line, status)
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert (result.stdout, contents()) == ("", before)


@pytest.mark.parametrize(
    "line",
    [
        "reconstruct counts.npy -o counts.npy",
        "reconstruct counts.npy -o ./sub/../counts.npy",
        "reconstruct counts.npy -o sub/up/counts.npy",
        "reconstruct counts.npy -o soft.npy",
        "reconstruct soft.npy -o counts.npy",
        "reconstruct counts.npy -o hard.npy",
        "reconstruct counts.npy --psf scene.npy -o scene.npy",
        "reconstruct counts.npy --trials pair.npz:trials -o pair.npz",
        "reconstruct counts.png -o x.tif --plot counts.png",
        "simulate x.npz.settings.json scene.npy -o x.npz",
        "export rule.json -o rule.json",
    ],
)
def test_no_output_replaces_an_input(run, line):
    os.mkdir("sub")
    for name, target in {"sub/up": "..", "soft.npy": "counts.npy"}.items():
        if name in line:
            symlink_or_skip(target, name)
    os.link("counts.npy", "hard.npy")
    np.savez("pair.npz", counts=1, trials=50)
    Image.new("L", (4, 4)).save("counts.png")
    bs.Rule.fixed(3).save("x.npz.settings.json")
    before = contents()
    assert "would replace the input" in run(line, 1).stderr
    assert contents() == before


def test_two_outputs_cannot_be_one_file(run):
    symlink_or_skip("x.tif", "x.png")
    assert "one file" in run("reconstruct counts.npy -o x.tif --plot x.png", 1).stderr


def test_a_name_that_the_output_cannot_encode_is_escaped(run):
    np.save("λ.npy", np.load("counts.npy"))
    line = f"reconstruct λ.npy counts.npy {QUICK} -o out"
    result = CliRunner(charset="cp1252").invoke(main, line.split())
    assert result.exit_code == 0, result.output
    assert "\\u03bb.npy: " in result.stdout


def test_a_read_only_file_is_kept(run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "scene.npy")  # even for root
    assert "read-only" in run("reconstruct counts.npy -o scene.npy", 1).stderr


@pytest.mark.parametrize(
    "line",
    [
        "simulate rule.json scene.npy -o out.npz",
        "simulate-counts scene.npy --exposure 9 -o out.npy",
        "design --prior 2 9 --budget 7 --no-randomize -o out.json",
        "reconstruct counts.npy --trials 50 --axes -2,-1 -o out.tif",
    ],
)
def test_the_record_repeats_the_run_from_another_folder(run, monkeypatch, line):
    summary = run.json(line)
    output = Path(line.split()[-1]).absolute()
    first, record = output.read_bytes(), json.loads(Path(f"{output}.settings.json").read_text())
    assert (record["version"], record["result"]) == (bs.__version__, summary)
    output.unlink()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    run(record["arguments"])
    assert output.read_bytes() == first


def test_the_record_holds_defaults_choices_and_checksums(run):
    run("reconstruct counts.npy --method tv -o x.npy")
    record = json.loads(Path("x.npy.settings.json").read_text(), parse_constant=pytest.fail)
    assert (record["settings"]["weight"], record["settings"]["boundary"]) == ("auto", "reflect")
    assert record["result"]["weight"] == bs.reconstruct(np.load("counts.npy"), method="tv").weight
    checksum = hashlib.sha256(Path("counts.npy").read_bytes()).hexdigest()
    assert record["sha256"] == {str(Path("counts.npy").resolve()): checksum}


def test_a_failed_write_keeps_the_earlier_output_with_its_record(run, monkeypatch):
    def fill_disk(stream, *args, **options):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run(f"reconstruct counts.npy {QUICK} -o x.npy")
    before = contents()
    monkeypatch.setattr(np, "save", fill_disk)
    result = run(f"reconstruct counts.npy {QUICK} --trials 50 -o x.npy", 1)
    assert result.stderr == "error: cannot write x.npy: No space left on device\n"
    assert contents() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_in_a_long_solve_leaves_nothing(run):
    np.save("counts.npy", np.random.default_rng(0).poisson(5, (700, 700)))
    np.save("psf.npy", [[2, 1, 1], [1, 1, 1], [1, 1, 1]])
    before = contents()
    line = f"reconstruct counts.npy --psf psf.npy {QUICK} --tol 1e-15 --max-iter 9999999 -o x.tif"
    command = [sys.executable, "-m", "pybernstop", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "corner" in process.stderr.readline()  # the work has begun
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
            assert process.stderr.read().strip() == "error: interrupted"
        finally:
            process.kill()
    assert contents() == before


def test_starting_up_loads_nothing_heavy():
    code = "import sys, pybernstop.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"scipy", "matplotlib", "tifffile", "PIL", "h5py", "ptufile", "pywt", "dask", "tqdm"}
    assert not heavy & set(loaded)
