"""Checkpoint readers and tensor statistics, without torch.

`opening.open_checkpoint` picks a reader for a path: `safetensors_file`, `torch_file`, `shards` for a model's
folder, or `zero` for a DeepSpeed checkpoint. `arrays` reads tensors that are in memory. Each returns a
`Checkpoint`, whose tensors know where their bytes are (`sources`, `strided`) and read them on demand.

`survey.survey` then streams the values through `measure`, makes one row for each tensor (`rows`), and lists
what is wrong (`verdict`).

Words used throughout:

    state    which tensors of a DeepSpeed checkpoint are read: the `weights`, the optimizer's fp32 copies of
             them (`master`), or Adam's moments (`exp_avg` and `exp_avg_sq`)
    stage    the ZeRO stage
    tied     of tensors that are the same stored elements under several names
    partner  under --diff, the tensor of the other checkpoint that a tensor is compared with
    sketch   the small histogram in a row of the table, drawn from a sample of the values
"""
