"""Does the work. Never touches the database."""
