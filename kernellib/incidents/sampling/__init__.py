"""A misread `top_k`, and distributions to sample from."""
