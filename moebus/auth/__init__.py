"""API keys, budgets and rate limits."""
