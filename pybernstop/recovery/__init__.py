"""Images from counts: likelihoods, operators, penalties, solvers and automatic choices."""
