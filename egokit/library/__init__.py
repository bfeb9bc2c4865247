"""A user's own footage: extracting features, a searchable library, and captions."""
