"""Measures commits: one after another, side by side, or by bisection."""
