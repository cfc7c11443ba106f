"""Topic and complexity classification, with no language model call."""
