"""Turns counts and timings into a verdict, by pure functions on NumPy and SciPy."""
