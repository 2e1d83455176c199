"""What runs in a worker process: the session, the timed passes and their clocks."""
