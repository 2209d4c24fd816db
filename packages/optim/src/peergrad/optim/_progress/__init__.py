"""What each peer of a run reports of itself lives here, with what follows from those reports.

The table of reports belongs to the node's loop, and any thread may read a view of it. Nothing here
touches a tensor.
"""
