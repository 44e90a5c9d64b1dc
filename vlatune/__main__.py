"""Run the command line as `python -m vlatune`."""

from vlatune.cli.main import main

main()
