"""Turns users' data files into the tokens, loss masks and order that a run trains on.

`prepare` is the entry point. A source, which is one entry of `data.train` or `data.eval`, goes through:

1. Finding its files: `sources`, and `hub` for Hugging Face data sets.
2. Reading rows: `reading` drives `json_file`, `table_file`, `arrow_file` and `text_file`.
3. Understanding rows: `columns` decides which key plays which role; `shapes` and `turns` build chats.
4. Tokenizing: `encoding` drives `text_encoder`, or `chat_encoder` with `prompted`, `spans` and `template`.
5. Storing: `store` is the format on disk, and `cache` decides whether a store can be reused.
6. Training: `dataset` splits the stores and makes batches, in the sequence that `order` gives.

A run resumes only if its data gives the same tokens again, so a change to the tokens of any accepted row
keeps existing runs from resuming.
"""
