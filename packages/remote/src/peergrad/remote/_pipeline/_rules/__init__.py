"""Decides what a pipeline's peers do, from what they say of themselves. None of it does I/O."""
