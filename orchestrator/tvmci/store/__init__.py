"""All SQL, for SQLite and PostgreSQL. The model's types go in and come out.

`schema` has the tables and `stored_forms` the JSON in them. `run_writer` is the only way to write a run. The
other modules each read, or write, one subject.
"""
