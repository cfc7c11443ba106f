"""Finds endpoints, models and their capabilities."""
