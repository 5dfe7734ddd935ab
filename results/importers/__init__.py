"""Reads other tools' results. `files` is the way in, `source` turns bytes into text, and `formats` reads the text."""
