"""The shape probe compares a variant with the plain model, on shapes that a test set lacks."""
