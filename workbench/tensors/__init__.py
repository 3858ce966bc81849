"""Checkpoint readers and tensor statistics, without torch.

`opening.open_checkpoint` picks a reader for a path: `safetensors_file`, `torch_file`, `shards` for a model's
folder, or `zero` for a DeepSpeed checkpoint. `arrays` reads tensors that are in memory. Each returns a
`Checkpoint`, whose tensors know where their bytes are (`sources`, `strided`) and hold none of them.

`survey.survey` then streams the values through `measure`, makes one row for each tensor (`rows`), and lists
what is wrong (`verdict`).
"""
