"""Proves the shared memory of a kernel whose barriers are steered by data on which all its threads agree."""
