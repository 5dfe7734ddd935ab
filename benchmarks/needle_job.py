from .tracking import asv_benchmarks

globals().update(asv_benchmarks("needle_job"))
