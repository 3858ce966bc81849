"""Read and write a run's folder, which is the only channel between a run and the commands that watch it.

`layout` names the files, `create` claims a folder, and `reader` turns one into a status and metrics.
docs/run-folder.md describes the stored format.
"""
