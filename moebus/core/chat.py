"""The internal chat request, which every dialect is parsed into and serialised from.

`extra` holds the client's unmodelled fields. They are sent only to an upstream of the client's dialect.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(slots=True)
class Text:
    text: str
    extra: dict[str, Any] | None = None
    type: Literal["text"] = "text"


@dataclass(slots=True)
class Image:
    url: str  # http(s) or data:
    detail: str | None = None
    extra: dict[str, Any] | None = None
    type: Literal["image"] = "image"


@dataclass(slots=True)
class OpaquePart:
    """A part that only its own dialect understands, such as audio or a file."""

    dialect: str
    body: dict[str, Any]
    type: Literal["foreign"] = "foreign"


Part = Annotated[Text | Image | OpaquePart, Field(discriminator="type")]


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, exactly as the model wrote it
    extra: dict[str, Any] | None = None


@dataclass(slots=True)
class Message:
    role: Role
    parts: list[Part] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str = ""
    seals: list[OpaquePart] = field(default_factory=list)  # signed reasoning; sent only to the upstream that signed it
    # The assistant turn as received, since signatures are valid only for that form. Set to None to edit the turn.
    native: list[dict[str, Any]] | None = None
    extra: dict[str, Any] | None = None

    @classmethod
    def from_text(cls, role: Role, text: str) -> Message:
        return cls(role, [Text(text)])

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def attachments(self) -> list[Part]:
        return [part for part in self.parts if not isinstance(part, Text)]


@dataclass(slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool | None = None
    extra: dict[str, Any] | None = None


@dataclass(slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # the one tool that is required


@dataclass(slots=True)
class ResponseFormat:
    """JSON output: any object, or one that conforms to `schema`."""

    schema: dict[str, Any] | None = None
    name: str = "response"
    strict: bool | None = None


@dataclass(slots=True)
class ChatRequest:
    messages: list[Message]
    model: str = ""
    stream: bool = False
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    response_format: ResponseFormat | None = None
    effort: Effort | None = None  # None uses the model's default
    user: str | None = None
    dialect: str = ""  # the client's: "chat", "messages" or "responses"
    extra: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)  # such as anthropic-beta; never a key

    @property
    def end_user(self) -> str | None:
        """The end user's id, from `safety_identifier`, `user` or `metadata.user_id`."""
        metadata = self.extra.get("metadata")
        metadata_user = metadata.get("user_id") if isinstance(metadata, dict) else None
        return str(self.extra.get("safety_identifier") or self.user or metadata_user or "") or None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.role == "tool" for message in self.messages)

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, Image) for message in self.messages for part in message.parts)

    @property
    def char_count(self) -> int:
        return sum([len(part.text) for message in self.messages for part in message.parts if isinstance(part, Text)])

    @property
    def question(self) -> str:
        """The text of the last user message."""
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "")
