"""Runs in a worker process: loads the two sides, runs the task on both and times them."""
