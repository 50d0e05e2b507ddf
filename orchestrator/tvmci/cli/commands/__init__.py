"""One function for each command. Its docstring is the command's help.

Each imports the API when it is called, so that `tvmci --help` loads only Typer.
"""
