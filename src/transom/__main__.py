from transom.services.cli.main import main

main()
