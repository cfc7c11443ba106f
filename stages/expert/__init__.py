"""The expert stage."""
