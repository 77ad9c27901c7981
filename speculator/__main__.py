from speculator.cli import main

main()
