"""Row versions, for optimistic concurrency.

A version is derived from the stored bytes, so every row has one, whichever release wrote it, and no document changes.
"""

import hashlib
import re
from dataclasses import dataclass

from moebus.core.errors import MoebusError

_VERSION = re.compile(r"([0-9a-f]{8})-[0-9a-f]{16}")


def compute_version(row_name: str, stored: bytes) -> str:
    return f"{_hash_name(row_name)}-{hashlib.sha256(stored).hexdigest()[:16]}"


def _hash_name(row_name: str) -> str:
    return hashlib.sha256(row_name.encode()).hexdigest()[:8]


@dataclass(slots=True, frozen=True)
class Precondition:
    """What an edit expects of the stored row. The default expects nothing."""

    body_version: str | None = None
    if_match: tuple[str, ...] = ()  # any one must match; "*" matches every existing row
    must_be_absent: bool = False

    @property
    def has_version(self) -> bool:
        return self.body_version is not None or bool(self.if_match)

    def check_version(self, row_name: str, current_version: str | None) -> None:
        """Raise a conflict unless it holds. `current_version` is None if the row does not exist."""
        if self.must_be_absent and current_version:
            raise MoebusError("conflict", "This name is already in use.", param="name")
        matches_header = not self.if_match or (current_version and {"*", current_version} & set(self.if_match))
        matches_body = self.body_version in (None, current_version) or self._is_copy_of_other_row(row_name)
        if not (matches_header and matches_body):
            reason = (
                "changed after you read it. Read it again, and repeat your edit"
                if current_version
                else "deleted after you read it. To create it again, omit the version"
            )
            raise MoebusError("conflict", f"version: nothing was saved, because this was {reason}.", param="version")

    def _is_copy_of_other_row(self, row_name: str) -> bool:
        """A version that was read under another row name is no precondition for `row_name`."""
        parts = _VERSION.fullmatch(self.body_version or "")
        return parts is not None and parts[1] != _hash_name(row_name)


UNCONDITIONAL = Precondition()
