"""Routes that call models."""
