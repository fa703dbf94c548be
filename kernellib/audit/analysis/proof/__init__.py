"""Decide whether a condition can hold: refute it, or find a point at which it does."""
