"""Turn a project's settings into the JSON that DeepSpeed is started with.

`plan` decides what wb.yaml leaves at `auto`, and `render` builds the JSON from that plan. The package `lint`
checks any DeepSpeed JSON. Nothing here imports DeepSpeed or torch.

A stage, in this package, is a ZeRO stage, and never a stage of a pipeline.
"""
