"""Makes `python -m workbench` the same as `wb`."""

from workbench.commands.app import main

main()
