"""This benchmark measures how much of the time DiLoCo's peers compute on slow links.

Each `peer` is a process on a host of `tools.netns`.
"""
