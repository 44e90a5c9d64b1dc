from vlatune.cli.main import main

main()
