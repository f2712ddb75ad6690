"""Adaptive acquisition and reconstruction for imaging with very few photons."""

from pybernstop import plots
from pybernstop._version import __version__
from pybernstop._warnings import DataWarning
from pybernstop.acquisition.planning import Forecast, plan
from pybernstop.acquisition.sampling import OutOfPulsesWarning, replay, simulate
from pybernstop.acquisition.scan import Scan, UnspentBudgetWarning
from pybernstop.diagnosing import diagnose
from pybernstop.diagnosis.beads import psf_from_beads
from pybernstop.diagnosis.calibration import find_defects, fit_noise
from pybernstop.diagnosis.dispersion import fit_dispersion
from pybernstop.diagnosis.findings import Diagnosis
from pybernstop.files.measurement import Calibration, Measurement
from pybernstop.files.reading import read, read_pulses, read_rois
from pybernstop.files.rois import Rois
from pybernstop.files.writing import write
from pybernstop.inputs.noise import Noise
from pybernstop.optics import microscope_psf
from pybernstop.phantom import shepp_logan
from pybernstop.prox import prox_tv
from pybernstop.reconstruction import reconstruct
from pybernstop.regions.measuring import measure
from pybernstop.regions.result import Regions
from pybernstop.result import Reconstruction
from pybernstop.simulation import simulate_counts
from pybernstop.solvers.iteration import ConvergenceWarning
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.designing import design
from pybernstop.stopping.estimation import Estimate, estimate, fit_prior
from pybernstop.stopping.oracle import oracle_allocation
from pybernstop.stopping.rule import Rule
from pybernstop.timing.depth import Depth, depth
from pybernstop.timing.lifetime import Lifetime, lifetime

__all__ = [
    "Beta",
    "Calibration",
    "ConvergenceWarning",
    "DataWarning",
    "Depth",
    "Diagnosis",
    "Estimate",
    "Forecast",
    "Lifetime",
    "Measurement",
    "Noise",
    "OutOfPulsesWarning",
    "Reconstruction",
    "Regions",
    "Rois",
    "Rule",
    "Scan",
    "UnspentBudgetWarning",
    "__version__",
    "depth",
    "design",
    "diagnose",
    "estimate",
    "find_defects",
    "fit_dispersion",
    "fit_noise",
    "fit_prior",
    "lifetime",
    "measure",
    "microscope_psf",
    "oracle_allocation",
    "plan",
    "plots",
    "prox_tv",
    "psf_from_beads",
    "read",
    "read_pulses",
    "read_rois",
    "reconstruct",
    "replay",
    "shepp_logan",
    "simulate",
    "simulate_counts",
    "write",
]
