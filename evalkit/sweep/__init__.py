"""Runs planned jobs from the parent process, and stores each one's row."""
