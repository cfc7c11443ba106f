"""The gateway API: `/v1/chat` and the status routes."""
