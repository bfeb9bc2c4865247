"""The one path from a model's name to its scores: load, predict, score."""
