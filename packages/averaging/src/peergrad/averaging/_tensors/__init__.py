"""Tensors and their memory live here: checks, staging areas, devices, packing and reductions.

These are plain functions and containers that any one thread may use. They know nothing of peers.
`_device` is the only module of the project that tells one kind of accelerator from another, and
`_bus` has the copies between the host and a device.
"""
