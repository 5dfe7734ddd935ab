"""Stores, judges and reports measurements. Never imports torch."""
