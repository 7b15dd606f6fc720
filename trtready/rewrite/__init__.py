"""Repairs: one driver, and small named rules in `rules/`."""
