"""The web dashboard and its HTTP API.

Each function in `views` reads the store and returns a response dataclass, whose fields are the keys of the
JSON and the columns of the CSV, in order. `app` serves each view as JSON, as CSV, and through its template.
"""
