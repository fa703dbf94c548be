"""Tracks the addresses and the known contents of tensors, and what Python reads from them."""
