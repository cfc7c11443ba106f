"""The output of each stage. It is stored in the trace, where later stages read it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from moebus.classification.heuristics import Complexity
from moebus.config.providers import SizeTier
from moebus.core.errors import ErrorInfo
from moebus.core.response import FinishReason

Confidence = Literal["high", "medium", "low"]
# The source of a plan: the planner, or the shortcut that replaced it.
PlanSource = Literal["planner", "classifier", "rule", "image", "length", "chore", "fallback", "direct"]
# The reason for escalating to a fallback model.
EscalationReason = Literal["low_confidence", "disagreement", "empty", "unparseable", "error"]


@dataclass(slots=True)
class Classification:
    tier: SizeTier
    complexity: Complexity
    tokens: int
    chore: bool = False  # an auxiliary request of a chat front end, such as for a title or tags
    timely: bool = False  # the answer is time-sensitive
    type: Literal["classification"] = "classification"


@dataclass(slots=True)
class Task:
    id: str
    category: str
    task: str  # if empty, the unchanged user request
    depends_on: list[str] = field(default_factory=list)
    tool: str | None = None  # the plan calls this tool itself, with no model
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class SearchSource:
    """A web search result, which the answer cites by its number."""

    number: int
    title: str
    url: str  # http(s), or empty
    text: str


@dataclass(slots=True)
class Plan:
    tasks: list[Task]
    chosen_by: PlanSource
    knowledge: str = ""  # from the graph
    searches: list[str] = field(default_factory=list)
    sources: list[SearchSource] = field(default_factory=list)
    probability: float | None = None  # of the classifier's top category, even if below the threshold
    type: Literal["plan"] = "plan"


@dataclass(slots=True)
class ToolUse:
    name: str
    arguments: str  # JSON text
    result: str
    failed: bool = False


@dataclass(slots=True)
class Draft:
    """A primary model's answer that did not become the task's result."""

    model: str
    text: str
    confidence: Confidence | None = None


@dataclass(slots=True)
class TaskResult:
    task: Task
    text: str = ""
    model: str = ""
    finish: FinishReason = "stop"
    confidence: Confidence | None = None  # of the primary, stated or from agreement; None if not requested
    escalated: bool = False  # `text` is a fallback model's answer
    error: ErrorInfo | None = None
    doubt: EscalationReason | None = None
    drafts: list[Draft] = field(default_factory=list)
    saved: float | None = None  # USD, compared with calling the fallback model first
    tools: list[ToolUse] = field(default_factory=list)
    parts_read: int = 0  # chunk summary calls for input that exceeds the context window
    messages_left_out: int = 0  # history messages dropped, oldest first


@dataclass(slots=True)
class ExpertResults:
    results: list[TaskResult]
    final: bool = False  # the single result is the final answer
    type: Literal["results"] = "results"


@dataclass(slots=True)
class ReplanRequest:
    """The judge's request for another planning round."""

    missing: str
    type: Literal["gap"] = "gap"


Decision = Annotated[Classification | Plan | ExpertResults | ReplanRequest, Field(discriminator="type")]
