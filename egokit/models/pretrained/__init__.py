"""Pretrained Hugging Face models."""
