"""The authors' released models, loaded from their checkpoints."""
