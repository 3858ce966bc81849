"""From a MODEL as the user names it to something `from_pretrained` opens."""
