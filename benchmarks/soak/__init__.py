"""These benchmarks keep a run going through endless churn, and check that nothing grows.

`processes` does so for an hour with real processes, and `simulated` for weeks of virtual time.
"""
