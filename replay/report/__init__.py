"""Aggregation, rendering and storage of replay reports."""
