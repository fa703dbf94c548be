"""The kernels, one package for each family, with upstream's names and arguments."""
