"""Imports users' kernels, tasks and metrics in isolation, and records what they read."""
