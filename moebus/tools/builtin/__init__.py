"""The built-in tools, and the subprocesses that run them."""
