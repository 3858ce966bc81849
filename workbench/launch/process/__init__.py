"""The processes of a run on one node: a supervisor, and the ranks that it starts and watches."""
