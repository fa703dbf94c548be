"""Runs a case in another process: `client.py` starts it, and `worker.py` is the child."""
