"""These programs and modules serve the work on peergrad, and are not shipped with it.

The benchmarks and `tests/internet` share `worker` and `netns`. The rest generate files, fuzz the
parsers and build the packages.
"""
