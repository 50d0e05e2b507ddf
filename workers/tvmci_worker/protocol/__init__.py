"""The types that cross a process boundary: between the driver, a host and its sandboxes.

A toolchain's interpreter imports this package, so it uses only Python 3.10 and the standard library.
"""
