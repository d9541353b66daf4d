from lorapod.cli import main

main()
