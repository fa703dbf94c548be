"""Makes CUDA C++ that was written for nvcc acceptable to NVRTC, which compiles device code only."""
