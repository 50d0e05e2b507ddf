"""The dashboard's views, each beside its response types. A field's name and position are a public format.

FastAPI publishes a view's docstring and its response types' docstrings in /openapi.json.
"""
