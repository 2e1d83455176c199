"""Turns predictions into per-sample counts. Nothing here needs torch."""
