"""`wb.yaml`: its schema, loading with overrides, and edits that keep comments."""
