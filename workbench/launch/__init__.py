"""Starting a run's processes and watching over them."""
