"""What the adapters for the Hugging Face Trainer and for Lightning share lives here.

It belongs to the training thread, and drives the run only through an `Optimizer`.
"""
