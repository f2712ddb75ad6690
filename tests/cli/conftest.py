import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import pybernstop as bs
from pybernstop.cli import main


class Shell:
    """Runs command lines in this process."""

    def __call__(self, line, status=0):
        arguments = shlex.split(line) if isinstance(line, str) else line
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, line):
        return json.loads(self(f"{line} --json").stdout, parse_constant=pytest.fail)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A shell in a folder that holds scene.npy, counts.npy (of 50 trials) and rule.json."""
    monkeypatch.chdir(tmp_path)
    scene = 0.02 + 0.3 * bs.shepp_logan(24)[:, 2:]
    np.save("scene.npy", scene)
    np.save("counts.npy", np.random.default_rng(0).binomial(50, scene))
    bs.design(bs.Beta(1, 10), 20).save("rule.json")
    return Shell()
