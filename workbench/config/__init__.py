"""Everything about `wb.yaml`, the file that holds a project's settings.

`schema` declares the keys. `project.load` finds the file, reads it with `document`, lays a stage and the
command line over it with `layers`, and validates the result; `explain` words the errors. `edit` changes one
key in place. `recipes`, `scaffold` and `starter` make a new project for `wb init`.

A stage, in this package, is an entry under `stages:` in wb.yaml: one run of a pipeline, and not a ZeRO stage.
"""
