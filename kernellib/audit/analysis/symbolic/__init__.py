"""Exact integer expressions that simplify themselves and know their own bounds."""
