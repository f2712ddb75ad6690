import shutil
import subprocess

import numpy as np
import pytest

import pybernstop as bs

RULES = {
    "two boundaries": lambda: bs.design(bs.Beta(1, 1), 20.3),
    "hardware": lambda: bs.design(
        bs.Beta(2, 20), 40, background=0.01, min_trials=8, max_trials=63, check_every=4, latency=3
    ),
    "random stretch": lambda: bs.Rule.from_table([0, 0, 1, 1], [0, 9, 0, 6], [0.9, 0, 0.7, 0]),
    "full byte": lambda: bs.Rule.until_detections(30, max_trials=255),
}

# Reads a detection and a draw for each pulse, and writes whether the rule goes on after it.
DRIVER = """
#include <stdio.h>
#include "rule.h"
int main(void) {
    FILE *record = fopen("pulses", "rb");
    uint32_t pulse[BS_RULE_MAX_TRIALS + 1][2];
    while (fread(pulse, sizeof pulse, 1, record)) {
        bs_rule_pixel pixel;
        int more = bs_rule_start(&pixel, pulse[0][1]);
        for (unsigned m = 1; m <= BS_RULE_MAX_TRIALS + 1; m++) {
            putchar('0' + more);
            if (more) more = bs_rule_record(&pixel, pulse[m][0] != 0, pulse[m][1]);
        }
    }
    return bs_rule_self_test();
}
"""


def compile_c(source, *options):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
    subprocess.run(["cc", *strict, *options, source], check=True)


@pytest.mark.parametrize("name", RULES)
def test_the_header_agrees_on_every_pulse(tmp_path, name):
    rule = RULES[name]()
    rule.export(tmp_path / "rule.h")
    (tmp_path / "main.c").write_text(DRIVER)
    compile_c(tmp_path / "main.c", "-o", tmp_path / "main")

    rng = np.random.default_rng(0)
    shape = (10_000, rule.max_trials + 1)
    detected = rng.random(shape) < rng.random((10_000, 1)) ** 2
    detected[:, 0] = False
    draws = rng.integers(2**31, size=shape)
    np.stack([detected, draws], axis=-1).astype(np.uint32).tofile(tmp_path / "pulses")
    output = subprocess.check_output([tmp_path / "main"], cwd=tmp_path)

    m = np.arange(shape[1])
    stops = draws / 2**31 >= rule.continue_probability(detected.cumsum(axis=1), m)
    expected = m < stops.argmax(axis=1)[:, None] + rule.latency
    np.testing.assert_array_equal(np.frombuffer(output, "S1").reshape(shape) == b"1", expected)


@pytest.mark.parametrize("stem", ["2 fast; #error $name", "größe", "int", "-"])
def test_any_file_name_gives_a_valid_header(tmp_path, stem):
    bs.Rule.fixed(2**33).export(tmp_path / f"{stem}.h")
    shutil.copy(tmp_path / f"{stem}.h", tmp_path / "copy.h")
    (tmp_path / "main.c").write_text('#include "copy.h"\n')
    compile_c(tmp_path / "main.c", "-fsyntax-only")


@pytest.mark.parametrize("name", RULES)
def test_the_csv_holds_the_whole_rule(tmp_path, name):
    rule = RULES[name]()
    rule.export(tmp_path / "rule.csv")
    k, m, level, period, latency = np.loadtxt(
        tmp_path / "rule.csv", int, delimiter=",", skiprows=1
    ).T
    copy = bs.Rule.from_table(k, m, level / 2**31, check_every=period[0], latency=latency[0])
    assert copy.max_trials == rule.max_trials
    nodes = np.triu_indices(rule.max_trials + 1)
    difference = copy.continue_probability(*nodes) - rule.continue_probability(*nodes)
    assert np.abs(difference).max() <= 2**-32


def test_rounding_keeps_a_node_randomised(tmp_path):
    bs.Rule.from_table([0, 0, 0], [0, 1, 2], [1 - 1e-12, 1e-12, 0]).export(tmp_path / "rule.csv")
    levels = np.loadtxt(tmp_path / "rule.csv", int, delimiter=",", skiprows=1)[:, 2]
    assert levels.tolist() == [2**31 - 1, 1, 0]


def test_other_formats_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.csv or \.h"):
        bs.Rule.fixed(3).export(tmp_path / "rule.txt")
    assert not list(tmp_path.iterdir())
