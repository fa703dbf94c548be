"""What must hold for a launch to be right. Each check is one file, and `run.py` lists them."""
