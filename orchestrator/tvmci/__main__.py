"""`python -m tvmci` is the `tvmci` command."""

from tvmci.cli.main import main

if __name__ == "__main__":
    main()
