"""Paged decode for Hopper, in CuTe DSL. `decode.py` is the place to start."""
