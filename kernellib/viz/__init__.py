"""Pictures of plain results: figures in one style, and explorers that work in JupyterLab and offline."""
