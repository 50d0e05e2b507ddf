"""One module for each `TaskKind`, named by the kind's value.

Each defines `run_task(request, context)`, which returns the response or raises `TaskFailedError`. The
annotation of `request` is the type that the request is decoded as.
"""
