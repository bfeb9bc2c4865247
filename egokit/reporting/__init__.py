"""Scores as tables, plots, comparisons and a page."""
