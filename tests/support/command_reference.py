"""Generates docs/commands.md: `python -m tests.support.command_reference > docs/commands.md`."""

import typer
from typer.testing import CliRunner

from tvmci.cli.main import app


def list_commands():
    """Return the words of each command, such as `["run"]` and `["db", "copy"]`."""
    commands = []
    for name, command in typer.main.get_command(app).commands.items():
        subcommand_names = getattr(command, "commands", None)
        if subcommand_names:
            commands.extend([name, subcommand_name] for subcommand_name in subcommand_names)
        else:
            commands.append([name])
    return commands


def generate_command_reference():
    sections = ["# Commands\n\nThis is what `tvmci COMMAND --help` prints.\n"]
    for words in list_commands():
        invocation = CliRunner().invoke(app, [*words, "--help"], prog_name="tvmci", terminal_width=110)
        sections.append(f"## {' '.join(words)}\n\n```\n{invocation.output}```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(generate_command_reference(), end="")
