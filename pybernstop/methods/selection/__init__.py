"""Choosing a weight, or the shares of a blend, by counts that were held out."""
