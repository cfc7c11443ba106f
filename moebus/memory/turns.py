"""Identify a conversation's turns, so that a later request can invalidate their answers.

A turn's id is a digest of the end user, the question and the question before it. It leaves out the answers and the
system prompt, which clients rewrite between turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from moebus.core.digest import digest
from moebus.memory.graph.passage import Namespace
from moebus.memory.question_heuristics import normalize_question


@dataclass(slots=True, frozen=True)
class TurnIds:
    """The second turn's id also represents all later turns, so a request has at most three earlier ids."""

    current: str
    own: list[str]  # invalidating any of these invalidates the current turn's answer
    earlier: list[str]  # together these cover the answers to all earlier turns

    @classmethod
    def from_questions(cls, namespace: Namespace, questions: Sequence[str]) -> Self:
        """`questions` has one user message for each turn, and is not empty."""

        def compute_id(index: int) -> str:
            return digest(
                namespace.user, [normalize_question(text.strip()) for text in questions[max(index - 1, 0) : index + 1]]
            )

        last = len(questions) - 1
        own = [compute_id(index) for index in sorted({min(1, last), last})]
        return cls(own[-1], own, [compute_id(index) for index in sorted({0, 1, last - 1}) if 0 <= index < last])
