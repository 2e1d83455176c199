"""A model to a changed model, with the coverage of the change."""
