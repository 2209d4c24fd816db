"""These benchmarks measure whole training runs, through `peergrad.optim`.

Each folder is one program, as are `loader` and `scale`. `accumulation` times `Optimizer.step()`
between rounds, for `benchmarks.rounds.speed`. Those that really train use the demo's model and
text.
"""
