"""The trainer, data loading, losses, and training a retriever or a captioner."""
