"""Trains a model whose stages live on different peers. docs/internals/pipelines.md explains how.

`AsyncPipeline` belongs to the node's loop, and has all its computing done on the training thread.
`Pipeline` is its blocking twin, whose calls serve as that thread.
"""
