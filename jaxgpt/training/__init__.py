"""A training run: the checks before it, the loop, and what it shows."""
