"""Reads stored cells along their parameters: curves, needle grids, load tests and peers."""
