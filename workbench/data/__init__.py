"""From users' files to the tokens, loss masks and order that a run trains on."""
