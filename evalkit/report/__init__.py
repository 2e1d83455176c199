"""Draws judged results as tables, files and a web page."""
