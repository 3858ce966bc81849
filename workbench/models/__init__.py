"""What wb can know about a model without torch: where it is, its configuration, its sizes and its kind.

Users name a model as `tiny`, `run:NAME`, a folder or a Hugging Face name. `locate.locate_model` turns that
into an absolute folder or a Hugging Face name, which may end in `@REVISION`. That is what
`hub.from_pretrained` opens, and what a parameter called `model` holds throughout this package. Loading the
weights is left to `workbench.nn`.
"""
