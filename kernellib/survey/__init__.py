"""Many audits from one file: the limit of each kernel, and the memory that it takes to get there."""
