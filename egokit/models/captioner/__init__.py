"""The trainable retrieval-augmented captioner."""
