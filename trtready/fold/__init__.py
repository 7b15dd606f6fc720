"""Exact rewrites that need no target: constants, shape arithmetic, no-ops and repeated work."""
