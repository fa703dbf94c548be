"""Page lengths that are read with the wrong integer type."""
