"""Reads a model's shape and weights, and computes its layers."""
