"""This benchmark plots each strategy's held-out loss against the bytes that it sent.

`runs` lists the strategies, and `peer` trains with one of them in a process of its own.
"""
