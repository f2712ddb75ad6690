"""The mean of each labelled region, with its uncertainty."""
