"""The functions that `import egokit` offers, and that the commands call."""
