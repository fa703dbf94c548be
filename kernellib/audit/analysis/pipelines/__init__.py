"""Runs the barriers and the shared-memory accesses of a block or a cluster, to find the order that they have."""
