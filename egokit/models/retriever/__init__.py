"""The cross-view retriever."""
