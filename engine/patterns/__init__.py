"""Sparse attention's settings, pattern files and their search."""
