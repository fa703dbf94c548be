"""Makes meta tensors pass for CUDA tensors."""
