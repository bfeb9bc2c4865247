"""Pure functions from predictions to per-item statistics, and from those to scores. No torch."""

CaptionItem = tuple[str, tuple[str, ...]]  # A predicted caption and its ground-truth captions.
