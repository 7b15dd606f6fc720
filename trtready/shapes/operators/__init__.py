"""Shape rules, by family of operator."""
