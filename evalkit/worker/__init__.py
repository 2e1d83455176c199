"""Both ends of the pipe between a command and the processes that run its models."""
