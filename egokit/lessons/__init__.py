"""Exercise checkers, and helpers that only notebooks use."""
