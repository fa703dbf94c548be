"""Plans, compiled kernels and the interpreter: the only place in `ops` that touches a compiler's internals."""
