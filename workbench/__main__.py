from workbench.commands.app import main

main()
