"""Symbolic links, which not every system lets a test make."""

import os
from contextlib import suppress

import pytest


def symlink_or_skip(target, name):
    """Windows refuses outside Developer Mode, and Wine 8 reports success but makes no link."""
    with suppress(OSError):
        os.symlink(target, name)
    if not os.path.islink(name):
        pytest.skip("needs symbolic links")
