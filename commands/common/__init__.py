"""What several commands share: Typer's set-up, options, printing, spinners and following a run."""
