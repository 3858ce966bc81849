"""What can be learnt, one file each."""
