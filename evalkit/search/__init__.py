"""`evalkit search` and `evalkit explain`: what to try, and what to make of the trials."""
