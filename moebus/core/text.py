"""Shorten text."""

OMISSION_MARKER = "\n[...]\n"


def truncate_middle(text: str, max_chars: int) -> str:
    """Keep the start and the end of `text`, where a prompt's instructions usually are."""
    return (
        text
        if len(text) <= max_chars
        else text[: max_chars // 2] + OMISSION_MARKER + text[len(text) - max_chars // 2 :]
    )
