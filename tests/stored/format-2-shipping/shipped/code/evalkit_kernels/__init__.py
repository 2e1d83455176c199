"""Tensor code. Nothing here imports evalkit."""
