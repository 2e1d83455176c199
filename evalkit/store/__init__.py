"""Keeps result folders, the caches and the history of attempts."""
