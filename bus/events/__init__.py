"""The schemas of the records on every topic."""
