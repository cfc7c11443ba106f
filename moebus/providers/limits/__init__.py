"""Rate and concurrency limits that all processes share."""
