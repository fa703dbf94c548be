"""Chooses the sizes to run, and finds the first at which a kernel fails."""
