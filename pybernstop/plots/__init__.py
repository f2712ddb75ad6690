"""Matplotlib plots. Each draws on the axes it is given, or on a new figure, and returns them."""

from pybernstop.plots.diagnosis import plot_diagnosis
from pybernstop.plots.images import plot_counts, plot_image
from pybernstop.plots.reconstruction import plot_reconstruction
from pybernstop.plots.regions import plot_regions
from pybernstop.plots.stopping import STRATEGIES, plot_dwell, plot_error, plot_forecast, plot_rule
from pybernstop.plots.timing import plot_depth, plot_lifetime

__all__ = [
    "STRATEGIES",
    "plot_counts",
    "plot_depth",
    "plot_diagnosis",
    "plot_dwell",
    "plot_error",
    "plot_forecast",
    "plot_image",
    "plot_lifetime",
    "plot_reconstruction",
    "plot_regions",
    "plot_rule",
]
