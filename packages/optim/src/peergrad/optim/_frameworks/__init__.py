"""What the adapters for the Hugging Face Trainer and for Lightning have in common.

It belongs to the training thread, and drives the run only through an `Optimizer`.
"""
