"""Rewrites for speed, which run once the precision is chosen, and what keeps an engine from being leaner."""
