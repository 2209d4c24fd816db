"""A caller finds a server for each request, and goes on with another when that one fails.

`ModuleClient` and its `ServerTable` belong to the node's loop, and see only encoded trees. `Caller`
runs on the user's thread, where it encodes and decodes tensors and joins the passes to autograd.
"""
