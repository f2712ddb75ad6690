"""How counts arise from an image: likelihoods and operators."""
