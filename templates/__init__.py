"""The DeepSpeed templates, and what `wb init` scaffolds."""
