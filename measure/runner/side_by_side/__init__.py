"""Verdicts that measure two commits afresh: `compare --run` and `bisect`."""
