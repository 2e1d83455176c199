"""Chooses what `evalkit search` and `evalkit explain` try, and interprets the trials."""
