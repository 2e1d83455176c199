"""Swaps kernels into a model, and reports which layers each change covers."""
