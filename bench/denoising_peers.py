"""What users do today: Anscombe + BM3D, a Gaussian blur, and Richardson-Lucy."""

import numpy as np
from scipy import ndimage


def anscombe_bm3d(counts, trials=None, threads=None):
    """BM3D between the Anscombe transform and Mäkitalo and Foi's unbiased inverse."""
    import bm3d

    profile = bm3d.BM3DProfile()
    if threads:
        profile.num_threads = threads
    smooth = bm3d.bm3d(2 * np.sqrt(counts + 3 / 8), 1.0, profile)
    return invert_anscombe(smooth) / (1 if trials is None else trials)


def invert_anscombe(smooth):
    """The mean counts whose Anscombe transform has the mean `smooth`."""
    smooth = np.maximum(smooth, 2 * np.sqrt(3 / 8))
    root = np.sqrt(3 / 2)
    mean = smooth**2 / 4 + root / (4 * smooth) - 11 / (8 * smooth**2) + 5 * root / (8 * smooth**3)
    return np.maximum(mean - 1 / 8, 0)


def best_blur(case):
    """The Gaussian blur of least true error."""
    rate = case.counts / (1.0 if case.trials is None else case.trials)
    blurs = (ndimage.gaussian_filter(rate, width) for width in np.geomspace(0.3, 16, 60))
    return min(blurs, key=case.error)


def richardson_lucy(counts, psf, score, most=200):
    """scikit-image's Richardson-Lucy at the iteration count of least `score`."""
    from skimage import restoration

    margin = max(psf.shape)  # its zero boundary would otherwise spoil the edges
    inside = (slice(margin, -margin),) * counts.ndim
    odd = np.pad(psf / psf.sum(), [(0, 1 - length % 2) for length in psf.shape])
    padded = np.pad(counts.astype(float), margin, "symmetric")
    tries = np.unique(np.geomspace(1, most, 24).round().astype(int))
    images = (restoration.richardson_lucy(padded, odd, n, clip=False)[inside] for n in tries)
    return min(images, key=score)
