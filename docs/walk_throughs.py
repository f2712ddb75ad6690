"""Run the manual's walk-throughs as they are written, and keep the figure that each one makes.

python docs/walk_throughs.py [PAGE ...]
"""

import contextlib
import re
import shlex
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from click.testing import CliRunner
from PIL import Image

from pybernstop.cli import main

DOCS = Path(__file__).resolve().parent


def run_page(page):
    """Run a page's Python and its commands in the current folder."""
    plt.switch_backend("agg")
    text, names = (DOCS / f"{page}.md").read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                outcome = CliRunner().invoke(main, shlex.split(line)[1:])
                assert outcome.exit_code == 0, outcome.output
    plt.close("all")


def list_pages():
    """The pages that save a figure.png, which the manual shows under the page's own name."""
    return [
        page.stem for page in sorted(DOCS.glob("*.md")) if "figure.png" in page.read_text("utf-8")
    ]


if __name__ == "__main__":
    for page in sys.argv[1:] or list_pages():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run_page(page)
            with Image.open("figure.png") as figure:
                picture = figure.convert("RGB")
        picture.thumbnail((1400, 1400))
        picture.quantize().save(DOCS / "pictures" / f"{page}.png", optimize=True)
