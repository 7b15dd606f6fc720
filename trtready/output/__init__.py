"""What is written to disk: the output folder, the cache, `repro/` and a Triton repository."""
