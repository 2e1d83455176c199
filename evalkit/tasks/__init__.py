"""Tasks turn a model and samples into predictions, and predictions into per-sample counts."""
