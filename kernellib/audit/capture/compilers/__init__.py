"""Hooks Triton, CuTe DSL and NVRTC, so that they compile without a GPU and their launches are recorded."""
