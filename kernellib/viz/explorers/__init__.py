"""Interactive pages that work in JupyterLab and offline."""
