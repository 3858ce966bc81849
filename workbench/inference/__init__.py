"""Uses a trained model: `evaluation` serves `wb eval`, `conversation` `wb chat`, and `exporting` `wb export`.

Each starts from a `stored_model.StoredModel`, which says where the weights are, and `loading` loads it.
"""
