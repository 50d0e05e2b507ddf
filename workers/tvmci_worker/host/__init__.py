"""Runs tasks on one machine: its inventory, leases, blob cache, sandboxes, toolchains and boards."""
