"""Hugging Face's transformers. Its models are PyTorch's modules, which that adapter sizes."""
