"""Verdicts that measure afresh: `compare --run` and `bisect`."""
