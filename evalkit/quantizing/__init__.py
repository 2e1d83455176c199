"""Rounds each tensor of a GGUF file to every type, and writes files of any mix of those."""
