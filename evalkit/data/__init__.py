"""Reads files, corpora and Hub sets into samples."""
