"""The shape probe: a variant beside the plain model, on the shapes that a test set lacks."""
