"""FP4 scales whose shape is not whole tiles, and examples to follow by hand."""
