"""Comparisons and alerts as a table, Markdown or JSON."""
