"""These benchmarks time averaging rounds and state downloads, with one process for each peer.

`round` times one kind of round, with `peer` as its child. `links` does so on shaped links, and
`speed` gathers rounds, `download` and the training's `accumulation` into the page of figures.
`plot` draws that page's summary.
"""
