"""Health, metrics, API documents and the console."""
