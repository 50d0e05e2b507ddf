"""The concepts of docs/architecture.md, as data.

Nothing here does I/O, and no field name is a stored or public format: `store.stored_forms`, `reports` and
`dashboard` map these types to theirs.
"""
