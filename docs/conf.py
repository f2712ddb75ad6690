"""Sphinx's settings. ``sphinx-build -W docs build/site`` makes the manual."""

from pybernstop import __version__

project, release, copyright = "pybernstop", __version__, "the pybernstop developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
html_theme, html_title = "furo", f"pybernstop {release}"
html_show_sourcelink = False

myst_heading_anchors = 3
default_role = "code"  # docstrings write `name` for a parameter or a function
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
napoleon_google_docstring = napoleon_use_rtype = False
napoleon_use_ivar = True
napoleon_attr_annotations = False


def escape_wildcards(app, context, lines):
    """In a command's help, * is the shell's wildcard and never begins emphasis."""
    lines[:] = [line.replace("*", r"\*") for line in lines]


def setup(app):
    app.connect("sphinx-click-process-description", escape_wildcards)
