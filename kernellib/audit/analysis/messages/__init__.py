"""Follows the integers that warps hand to one another through a ring of slots in shared memory."""
