"""Symbolic shapes, and the optimisation profiles that follow from them."""
