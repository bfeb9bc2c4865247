"""Linear baselines, which need no neural network."""
