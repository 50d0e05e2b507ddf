"""The `tvmci` command: parses arguments, calls `tvmci.api`, and prints. It alone handles signals."""
