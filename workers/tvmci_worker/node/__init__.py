"""Makes a machine part of a cluster: its Ray node, the actor that owns its host, and calls to the head."""
