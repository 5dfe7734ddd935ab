"""The asv suites and their workloads."""
