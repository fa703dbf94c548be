"""Stands in for the libraries of NVIDIA's driver, so that code which asks them sees the card of the audit."""
