"""Spreads cells over a Ray cluster."""
