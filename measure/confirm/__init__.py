"""`regressions --confirm`: measures the commits of open alerts side by side, and stores the proofs."""
