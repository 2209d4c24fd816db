"""The stored forms of a training state live here, with the checks of one that is loaded.

Any thread may call the functions for formats and files. What takes a `Replica` belongs to the
training thread. Nothing here touches the network.
"""
