"""These benchmarks time calls of remote experts beside hivemind's, and count a search's lookups."""
