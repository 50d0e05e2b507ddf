"""Starts and stops a cluster's nodes, and carries requests between a client and the head.

On a client: `address`, `client`, `uploads`, `submission` and `follower`.
On each node: `nodes` starts a `supervisor`, which runs Ray.
On the head: the supervisor also runs the HTTP `service`, which gives each submission to a `driver_job`.
"""
