"""Repairs of loops, branches and sequences, and the formulas that only they use."""
