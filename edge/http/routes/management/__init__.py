"""Routes that read and edit keys, templates, memory and past requests."""
