"""What the attention kernels for Hopper share, in CuTe DSL: the schedule, the ring of pages, and the merge."""
