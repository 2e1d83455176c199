"""Judges stored measurements, and gives each result its row."""
