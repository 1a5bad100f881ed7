from tenfold.cli.main import main

main()
