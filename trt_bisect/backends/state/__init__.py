"""Give a worker the state of the user's modules.

A pickle names a module's function, and the worker imports that module anew. So the worker has its
own loggers, locks and sessions, but lacks all that the caller has set since. `gather` lists what
the function may read, and `restore` makes the worker's modules agree with that list.
"""
