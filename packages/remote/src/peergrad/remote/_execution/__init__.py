"""Modules are run here, a batch at a time, and never on the network's loop.

`Executor` belongs to the loop. It admits requests, and decides which of them form the next batch.
All else runs on the one thread that owns the device: a `ServedModule` turns a batch of `Job`s into
answers, with `PassSeeder` to make a pass repeatable, and a `Trainer` to step the optimizer.
"""
