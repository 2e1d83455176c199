"""The kernel loop: profile a model, try kernels on practice data, and submit one."""
