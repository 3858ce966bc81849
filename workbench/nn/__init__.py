"""Hugging Face models in torch, without a training engine: loading, forward passes, losses and sampling."""
