"""Input validation and error mapping for the gateway API's routes."""

from functools import wraps
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from edge.http.request import RequestContext
from edge.http.routing import Handler, build_json_response, define_object
from moebus.core.errors import ErrorCode, ErrorInfo, MoebusError, build_field_error
from moebus.dialects.embeddings import EmbeddingInput
from moebus.dialects.gateway import write_validation_error
from moebus.dialects.protocols import Json

MAX_INPUTS = 2048
ATTEMPTED = define_object("Attempted", provider=str, model=str, latency_ms=float, attempted=list[Json])


def _normalize_inputs(value: Any) -> Any:
    """OpenAI's APIs also accept a single string or token list, which this wraps in a list."""
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


Inputs = Annotated[
    list[Any],
    Field(min_length=1, max_length=MAX_INPUTS),
    BeforeValidator(_normalize_inputs, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


def validate_inputs(name: str, inputs: list[Any]) -> list[EmbeddingInput]:
    if set(map(type, inputs)) == {str} or all(
        type(tokens) is list and set(map(type, tokens)) == {int} for tokens in inputs
    ):
        return inputs
    raise build_field_error(name, "Input should be a text, a list of tokens, or a list of either")


def map_validation_errors(handler: Handler) -> Handler:
    """The gateway API returns 422 for a malformed field, and 400 for an unknown name."""

    @wraps(handler)
    async def handle_request(http_context: RequestContext) -> Any:
        try:
            return await handler(http_context)
        except MoebusError as error:
            if error.info.code != "invalid_request" or not error.info.param:
                raise
            location = "body" if http_context.request.method == "POST" else "query"
            return build_json_response(write_validation_error(error.info, location), 422)

    return handle_request


def recode_error(error_info: ErrorInfo, code: ErrorCode) -> MoebusError:
    return MoebusError(code, error_info.message, retry_after_s=error_info.retry_after_s, **error_info.details)
