"""The two ways to start a sandbox: as a process, or in a container. Nothing else differs between them."""
