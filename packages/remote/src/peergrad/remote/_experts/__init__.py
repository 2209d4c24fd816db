"""A mixture of experts routes each token to the best few modules of a grid, and mixes the answers.

`_beam_search` does no I/O: it asks which cells are alive, and `_mixture` looks that up for it. Both
run on the user's thread.
"""
