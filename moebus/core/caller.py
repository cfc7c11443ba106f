"""The identity, priority and restrictions of a request's caller."""

from dataclasses import dataclass
from enum import IntEnum


class Priority(IntEnum):
    """Lower values get model capacity first."""

    INTERACTIVE = 0
    JOB = 1
    BACKGROUND = 2


@dataclass(slots=True, frozen=True)
class Caller:
    owner: str
    end_user: str | None = None  # set by a front end whose users share one key
    priority: Priority = Priority.INTERACTIVE
    key_id: str | None = None  # selects the budget to charge; never the secret
    local_only: bool = False  # no hosted model, web search or remote tool
    no_store: bool = False  # upstream error messages, which can quote the request, are not stored
