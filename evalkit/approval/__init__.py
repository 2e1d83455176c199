"""Approval records: making one, merging several, and telling whether one still holds."""
