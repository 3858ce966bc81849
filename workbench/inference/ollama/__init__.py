"""Tells Ollama how a GGUF export was prompted in training."""
