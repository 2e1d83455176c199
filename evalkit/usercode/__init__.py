"""Users' kernels, tasks and metrics: importing them apart, and recording what they read."""
