"""Makes and serves typed remote calls, each on a stream of its own.

Stubs and handlers run on the node's loop. They touch only streams: a stub needs no more of a node
than `StreamOpener` names.
"""
