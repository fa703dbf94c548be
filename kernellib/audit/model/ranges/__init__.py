"""Numbers that depend on a searched size, and the sizes for which one run of the host code holds."""
