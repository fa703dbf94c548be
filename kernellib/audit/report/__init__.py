"""Turns the result of an audit into text, HTML and JSON."""
