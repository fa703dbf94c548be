"""The Hopper kernel, which holds each row in the shared memory of one cluster of blocks."""
