"""Inputs, and the comparison of outputs."""
