"""A report as words: one outline, written out for a terminal or as HTML."""
