"""Turn results into Rich text, tables and charts, for both the command line and the dashboard."""
