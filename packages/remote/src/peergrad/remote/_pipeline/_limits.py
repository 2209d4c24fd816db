"""These bound what a pipeline keeps, and how long it waits."""

MAX_STAGES = 64
MAX_MEMBERS = 256
"""It is that of an averaging group. Further peers stand by."""
MAX_MICRO_BATCHES = 2**14
"""A step or an evaluation has at most so many."""
MAX_TIES = 256
MAX_EVALUATIONS = 64
"""A step may be evaluated so often."""
MAX_LISTED_CHECKPOINTS = 8 * MAX_STAGES
MAX_TEXT_CHARACTERS = 1000
MAX_INBOX_BYTES = 2**35

STALL_SECONDS = 60.0
"""A message between two stages is given up once it has not moved for this long."""
PATIENCE_SECONDS = 5.0
"""A plan waits this long, or as long as the last round took, for a peer that should come soon."""
STUCK_SECONDS, STUCK_FACTOR = 30.0, 10
"""A piece of work is stuck after this long, and after this many times the longest of late."""
GOING_BACK_SECONDS = 15.0
"""A stage is missing for at least this long before the run goes back to a checkpoint."""
LISTING_SECONDS = 120.0
"""The DHT lists a dead peer for up to this long, and the run waits no longer for a listed one."""
FINISHED_SECONDS = 30.0
"""A finished run is waited for this long, since its holders may be starting again."""
RETRY_SECONDS = 0.5
INQUIRY_SECONDS = 2.0
CHECK_EVERY_STEPS = 100
"""Replicas compare their weights this often, and tied weights are copied afresh."""
MAX_BARREN_ROUNDS = 16
"""So many rounds in a row may drop all their micro-batches."""
