"""What each command does, apart from parsing arguments and printing.

A command is the module of its name, and its helpers are the modules that start with that name,
such as `tune` and `tune_race`. The command line (`vlatune.cli`) and the Python API (`vlatune.api`)
both call these modules.
"""
