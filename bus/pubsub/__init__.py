"""Lossy publish/subscribe between processes, for tokens and cancellations."""
