"""Decode and store for Hopper, in CuTe DSL. `decode.py` and `store.py` are the places to start."""
