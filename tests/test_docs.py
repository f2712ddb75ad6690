"""The walk-throughs run as they are written, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("file-to-figure", {"image.tif", "image.png", "figure.png"}),
        ("camera-to-table", {"figure.png", "image.tif", "table.csv"}),
        ("bits-to-video", {"video.tif", "figure.png"}),
        ("pilot-to-rule", {"plan.png", "rule.h", "rule.csv"}),
        ("scan-loop", {"run.npz"}),
        ("lifetime", {"tau.tif", "tau.png", "g.tif", "figure.png"}),
        ("depth", {"depth.tif", "depth.png", "signal.tif", "figure.png"}),
    ],
)
def test_a_walk_through_runs(page, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "docs" / "walk_throughs.py")["run_page"](page)
    assert written <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
