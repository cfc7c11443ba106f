"""Downloads and runs local servers."""
