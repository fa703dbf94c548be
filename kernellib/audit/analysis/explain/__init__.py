"""Turns the solver's answers into findings, source lines and lanes that a person can read."""
