"""Acquiring counts and trials, in simulation or from recorded pulses."""
