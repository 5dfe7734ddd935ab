"""Runs requests: the scheduler, the KV cache and a step on the device."""
