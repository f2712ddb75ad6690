"""Minimising a negative log-likelihood, the data term, plus a penalty.

The image x is the primal variable. The dual variables of total variation (TV), one for each pair of
neighbours, are called flows. The gap is the objective minus a lower bound on its minimum, which the
dual variables give. The residual is the gap relative to that bound. A field is a flat array that
holds either one value for each pixel or, in a few entries, one constant for all.
"""
