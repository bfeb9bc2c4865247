"""Readers of prediction and ground-truth files. They know ids and layouts, but no benchmark."""
