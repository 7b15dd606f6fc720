"""A seeded differential fuzzer for the work on the graph: the original against the prepared model, on ONNX Runtime.

    python -m scripts.fuzz_rules [--graphs 2000] [--seed 0] [--keep DIR] [GENERATOR ...]

A generator (`families/`) writes a few random nodes on a `Draft`. `reference.py` finds what they compute, `nesting.py`
puts them at the top level, in a branch or in a loop, or feeds them constants, and `trial.py` prepares the model and
compares. A graph follows from its generator's name and its seed alone.
"""
