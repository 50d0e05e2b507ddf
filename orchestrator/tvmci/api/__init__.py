"""The application layer: validates options, builds requests, and returns typed reports.

`import tvmci` exports its public functions. The command line calls the same code.
"""
