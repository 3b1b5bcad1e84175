from crossdock_router.cli.main import main

main()
