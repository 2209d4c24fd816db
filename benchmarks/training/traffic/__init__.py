"""This benchmark plots each strategy's held-out loss against the bytes that it sent.

`runs` lists the strategies and `tasks` the models. `swarm` makes a run, with a `peer` in each
process.
"""
