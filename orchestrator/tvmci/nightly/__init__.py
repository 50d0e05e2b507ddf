"""Follows a branch or TVM's releases, night after night. `workflow.run_nightly` is the entry point."""
