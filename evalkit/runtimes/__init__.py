"""Runtimes answer the requests that tasks make."""
