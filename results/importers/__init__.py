"""Reads other tools' results. `files` is the way in, `source` turns bytes into text, and each format has one file."""
