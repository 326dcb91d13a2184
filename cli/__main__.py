from polycone_cli.main import run

run()
