"""Check DeepSpeed JSON files, without importing DeepSpeed.

`check` is the entry point. It reads the text with `json_file`, checks each key in `parsed_config` against the
table in `keys`, and then applies the `rules` and `engine_rules` on combinations of keys.
"""
