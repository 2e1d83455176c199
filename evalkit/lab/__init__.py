"""Quick trials of candidate variants, in a worker. Shared by `explain` and `search`."""
