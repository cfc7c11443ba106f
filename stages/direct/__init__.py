"""The direct path: one model answers, with no experts."""
