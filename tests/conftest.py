import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored, and their child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def measured_data():
    """The folder of other people's measurements, which the project may not redistribute."""
    folder = os.environ.get("PYBERNSTOP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs measured data: set PYBERNSTOP_DATA to its folder")
    return Path(folder).resolve()  # some tests change the working folder
