"""Small utilities that every layer uses: the clock, exit codes, the home directory, text and units."""
