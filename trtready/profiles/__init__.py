"""Optimisation profiles: the sizes that the user asked for, and those at which the model can run."""
