"""Turns command-line keys and YAML files into jobs."""
