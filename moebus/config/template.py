"""Expert templates: which experts there are, and how a request is planned and judged."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moebus.config.loader import ConfigModel
from moebus.config.providers import RoleSpec

GENERAL = "general"
VISION = "vision"
LONG_CONTEXT = "long_context"
TOOL_AGENT = "tool_agent"  # serves coding agents on the direct path, and takes no tasks

# The description of each standard category, as shown to the planner.
CATEGORIES = {
    VISION: "questions about an attached image",
    "math": "calculation, algebra and proofs",
    "code_reviewer": "writing, explaining or reviewing code",
    "reasoning": "logic puzzles and careful deduction",
    "science": "physics, chemistry, biology and the earth",
    "data_analysis": "statistics, SQL and working with tables",
    "creative_writing": "stories, poems and other imaginative text",
    "devops_sre": "servers, containers, deployment and outages",
    "security_analysis": "vulnerabilities, threats and defences",
    "translation": "putting text into another language",
    "legal_advisor": "laws, contracts and court decisions",
    "medical_consult": "health, illness and treatment",
    LONG_CONTEXT: "very long documents or conversations",
    GENERAL: "facts, summaries and anything else",
}
# Extended thinking is off for these, unless the template or the client enables it.
NON_THINKING_CATEGORIES = frozenset(CATEGORIES) - {
    "math",
    "reasoning",
    "science",
    "security_analysis",
    "legal_advisor",
    "medical_consult",
}

Count = Annotated[int, Field(ge=0)]
Category = Annotated[str, Field(pattern=r"^\w[\w .-]{0,63}$")]
Example = Annotated[str, Field(min_length=1, max_length=2000)]
EscalationSignal = Literal["confidence", "agreement"]


class ExpertModel(ConfigModel):
    model: str = Field(min_length=1)
    endpoint: str | None = None
    role: Literal["always", "primary", "fallback"] | None = None

    @property
    def name(self) -> str:
        return f"{self.model}@{self.endpoint}" if self.endpoint else self.model


class Expert(ConfigModel):
    models: list[ExpertModel] = []  # empty: selected from the registry by the request's tier
    system_prompt: str = ""
    context_window: int | None = Field(None, gt=0)
    thinking_mode: bool | None = None
    description: str = ""  # shown to the planner
    examples: list[Example] = Field([], max_length=200)  # requests that the classifier should send here
    escalate_on: EscalationSignal | None = None  # None: inherited from the template
    tools: list[str] | None = None  # names or patterns such as "files_*"; None: whichever suit the request

    @model_validator(mode="after")
    def _validate_agreement_models(self) -> Self:
        primaries, fallbacks = self.split_models_by_role()
        if self.escalate_on == "agreement" and (len(primaries) < 2 or not fallbacks):
            raise ValueError("escalate_on: agreement needs two models with role primary and one with role fallback")
        return self

    def split_models_by_role(self) -> tuple[list[str], list[str]]:
        """The names of the primaries and of the fallbacks."""
        if always := [model.name for model in self.models if model.role == "always"]:
            return always, []
        primaries = [model for model in self.models if model.role == "primary"]
        primaries = primaries or [model for model in self.models if model.role is None][:1] or self.models[:1]
        fallbacks = [model for model in self.models if all(model is not primary for primary in primaries)]
        return [model.name for model in primaries], [model.name for model in fallbacks]


class Template(ConfigModel):
    experts: dict[Category, Expert] = Field(min_length=1, max_length=100)
    judge_model: str | None = None
    planner_model: str | None = None
    judge_prompt: str | None = None
    planner_prompt: str | None = None
    enable_cache: bool = True
    enable_graphrag: bool = True
    enable_web_research: bool = True
    max_agentic_rounds: Count | Literal["unlimited"] = 3
    force_think: bool = False
    history_max_turns: Count = 0
    graphrag_max_chars: Count = 0
    agent_cache: bool = False
    agent_graphrag: bool = False
    agent_ingest: bool = False
    description: str = ""
    escalate_on: EscalationSignal = "confidence"  # agreement applies to the experts that have two primaries
    roles: dict[str, RoleSpec] = {}  # override the configuration's roles for this template
    learn_from_answers: bool = False  # learned facts are stored per owner, not per end user

    @property
    def general_category(self) -> str:
        """The default category, for tasks that match no other."""
        candidates = (name for name in self.experts if name not in (VISION, LONG_CONTEXT, TOOL_AGENT))
        return GENERAL if GENERAL in self.experts else next(candidates, next(iter(self.experts)))

    def get_expert(self, category: str) -> Expert:
        """Fall back to the general expert if the template has no `category`."""
        return self.experts.get(category) or self.experts[self.general_category]

    def list_model_references(self) -> Iterator[tuple[str, str]]:
        """Yield (field path, model name) for every model that the template references."""
        for field_path, name in (("judge_model", self.judge_model), ("planner_model", self.planner_model)):
            if name:
                yield field_path, name
        for category, expert in self.experts.items():
            for index, model in enumerate(expert.models):
                yield f"experts.{category}.models[{index}]", model.name


def build_standard_template() -> Template:
    """Return a template with every standard expert, using the registry's models."""
    return Template(experts={category: Expert() for category in CATEGORIES})
