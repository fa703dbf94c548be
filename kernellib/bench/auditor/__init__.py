"""The auditor's benchmark: its time and memory on released kernels with known bugs."""
