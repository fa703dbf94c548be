"""Runs the integer part of a launch on one set of contents, to learn what it leaves in its tensors of integers."""
