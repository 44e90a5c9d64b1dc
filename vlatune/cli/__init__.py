"""The `vlatune` command line: one thin module per subcommand.

Each subcommand validates its options first, and only then imports the code that does the work.
So `--help` and a mistyped option never wait for torch.
"""
