"""The learned prior: a small network that looks at counts and chooses how to average them."""

from pybernstop.denoiser.network import Denoised, denoise

__all__ = ["Denoised", "denoise"]
