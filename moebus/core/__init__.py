"""The internal chat model, errors and shared utilities."""
