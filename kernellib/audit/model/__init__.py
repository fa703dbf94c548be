"""The plain data that the other packages pass to each other."""
