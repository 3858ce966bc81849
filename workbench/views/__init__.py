"""Rich renderables that the command line and the dashboard share."""
