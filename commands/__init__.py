"""The `wb` command line: one module for each command, which parses flags, calls the library and prints."""
