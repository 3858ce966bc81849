"""How `wb inspect` and `parameter_overview` show a checkpoint's tensors: tables, histograms and CSV."""
