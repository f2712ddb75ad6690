"""The learned prior: a small network that computes, from the counts, weights to average them."""

from pybernstop.denoiser.network import Denoised, denoise

__all__ = ["Denoised", "denoise"]
