"""Tables and histograms of a checkpoint's tensors."""
