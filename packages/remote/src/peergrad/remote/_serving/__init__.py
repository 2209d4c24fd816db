"""A server puts modules behind an executor, and announces them.

`AsyncModuleServer` belongs to the node's loop, and reaches its modules only through the executor's
thread. Its `Responder` answers requests, and `ModuleServer` is its blocking twin.
"""
