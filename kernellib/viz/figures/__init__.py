"""The figures of one family, of a benchmark or of a survey."""
