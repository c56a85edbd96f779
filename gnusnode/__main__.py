from gnusnode.cli.main import main

main()
