"""Choosing a weight, or the mixture of several estimates, by counts that were held out."""
