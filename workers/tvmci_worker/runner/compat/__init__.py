"""The names that differ between TVM's versions, or that are private to TVM and may change.

The rest of the runner calls these functions, so supporting a new version of TVM changes only this package.
"""
