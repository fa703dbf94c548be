"""The survey that ships: cases for other libraries' kernels and for our own, listed in `field.toml`."""
