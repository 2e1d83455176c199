"""Tools that look inside a model: they capture, compare and time its layers' calls."""
