"""Finds and checks all that a sweep needs, before any model loads."""
