"""Catches kernels whose measurement would mean nothing."""
