"""Turns users' data files into the tokens, loss masks and order that a run trains on.

`prepare` is the entry point. A source, which is one entry of `data.train` or `data.eval`, goes through:

1. Finding its files: `sources` with `folders`, and `hub` for Hugging Face data sets.
2. Reading rows: `reading` drives `json_file`, `table_file`, `spreadsheet_file`, `arrow_file` and `text_file`.
3. Understanding rows: `formats` applies `data.format`; `columns` decides which key plays which role;
   `dialects` rewrites other tools' forms; `shapes` and `turns` build chats.
4. Tokenizing: `encoding` drives `text_encoder`, or `chat_encoder` with `prompted`, `spans` and `template`.
   Rows that are token ids go to `token_encoder`.
5. Storing: `store` is the format on disk, and `cache` decides whether a store can be reused.
6. Training: `dataset` splits the stores and makes batches, in the sequence that `order` gives.

`stats` counts what is stored, and `likeness` compares the rows by what `wording` has kept of them.

A run resumes only if its data gives the same tokens again, so a change to the tokens of any accepted row
keeps existing runs from resuming.
"""
