"""Queued jobs."""
