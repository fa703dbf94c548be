"""Run a kernel's slice once, for every program, thread and iteration at the same time."""
