"""A job as its producer writes it: a Chat Completions body with a few fields of its own."""

import re
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError

from bus.events.requests import MAX_REQUEST_BYTES
from moebus.core.chat import ChatRequest
from moebus.core.digest import digest
from moebus.core.errors import MoebusError, build_body_error, build_field_error
from moebus.dialects.common.validation import MAX_DEPTH, is_too_deep
from moebus.dialects.openai_chat.parse_request import ChatBody, read_request

MAX_ID_CHARS = 256
TOPIC_NAME = re.compile(r"(?!\.\.?$|__)[\w.-]{1,249}", re.ASCII)


def _coerce_number(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


_text_or_number = BeforeValidator(_coerce_number, json_schema_input_type=str | float | None)


class JobFields(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    id: Annotated[str | None, _text_or_number] = Field(
        None, min_length=1, max_length=MAX_ID_CHARS, description="The same id twice is one job. Ids are per owner."
    )
    owner: str | None = Field(None, min_length=1, max_length=MAX_ID_CHARS, description="Whose cache and graph it uses.")
    expected: Annotated[str | None, _text_or_number] = Field(None, description="A gold answer, for replay to score.")
    reply_to: str | None = Field(None, description="On Kafka, a topic for the result. The header of that name wins.")
    key_id: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_ID_CHARS,
        description="On Kafka, the id of the key whose policies apply. The header of that name wins.",
    )
    local_only: StrictBool = Field(False, description="Use no hosted model, web search or remote tool.")


class JobBody(ChatBody, JobFields):
    """A job: a Chat Completions request with an optional id, owner and gold answer."""


def parse_job(value: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(value.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        message = f"The job is not valid JSON, at character {error.pos + 1}: {error.msg}."
        raise MoebusError("invalid_request", message, param="body") from None
    if not isinstance(document, dict):
        raise build_field_error("body", "a job is a JSON object")
    return document


def check_size(value: bytes) -> None:
    if len(value) > MAX_REQUEST_BYTES:
        raise MoebusError("too_large", f"The job is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")


def read_fields(document: Any) -> JobFields:
    try:
        return JobFields.model_validate(document)
    except ValidationError as error:
        raise build_body_error(error) from None


def read_job_chat(document: dict[str, Any]) -> ChatRequest:
    return read_request({name: value for name, value in document.items() if name not in JobFields.model_fields})


def compute_fingerprint(document: dict[str, Any]) -> str:
    """Hash the job's content, independent of its JSON formatting and its delivery options."""
    if is_too_deep(document):
        raise build_field_error("body", f"nested more than {MAX_DEPTH} levels deep")
    ignored_fields = ("version", "id", "owner", "reply_to", "stream")
    return digest({name: value for name, value in document.items() if name not in ignored_fields})
