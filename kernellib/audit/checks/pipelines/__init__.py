"""The checks of shared memory for a kernel whose threads hand data over in ways that counts of barriers do not show."""
