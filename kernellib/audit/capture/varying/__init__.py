"""Runs host code with a size that stands for a whole part of a range."""
