"""Holds a peer's stage, its batches and its files. All of it blocks, so the loop calls none of it.

The stage and the batches belong to the training thread, and the files to any worker thread.
"""
