"""Moves results between databases: exports, merges and the history branch."""
