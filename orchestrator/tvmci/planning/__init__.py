"""Turns a request and the user's files into jobs, without running any of the user's code.

`planner.Planner` reads the suite files, discovers and hashes the workloads, and returns a `RunSpec`. That is
plain data, so it can travel to a cluster. Once a toolchain has validated the spec's targets and pipelines,
`plan_builder.build_plan` expands it into numbered jobs.
"""
