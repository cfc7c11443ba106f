"""The patterns that recognise a premature stop, and the review queue of stop samples that none matched."""

import asyncio
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from edge.http.request import RequestContext
from edge.http.routing import UNREADABLE_ROW, Routes, build_json_response, define_list, define_object
from moebus.agents.markup_parser import parse_markup
from moebus.agents.patterns import DEFAULT_PATTERNS, MAX_PATTERN_CHARS, Pattern, extract_tail, try_pattern
from moebus.agents.stop_samples import MAX_SAMPLES, StopSample
from moebus.core.errors import build_field_error
from moebus.dialects.openai_chat.parse_request import read_request
from moebus.dialects.protocols import Json
from stages.direct.stop_review import enqueue_classification

HIDDEN_FIELDS = {"version", "key_id", "local_only"}  # of a stop sample

routes = Routes()

PATTERN = define_object("StoredPattern", Pattern, id=str, built_in=bool, changed=bool, too_slow=bool)
PATTERNS = define_object("Patterns", data=define_list(PATTERN), unreadable=define_list(UNREADABLE_ROW))
VERDICT = define_object("Verdict", premature=bool, reason=str | None, pattern_id=str | None, ending=str)
REVIEW = define_object("Review", suggestion=str, premature=bool | None, reasoning=str)
STOP_SAMPLE = define_object("Ending", REVIEW, id=int, owner=str, request_id=str, at=float, model=str, tail=str)


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class PatternChange(StrictBody):
    pattern: str | None = Field(None, min_length=1, max_length=MAX_PATTERN_CHARS)
    kind: Literal["literal", "regex"] | None = None
    language: str | None = Field(None, max_length=40)
    category: str | None = Field(None, max_length=40)
    enabled: bool | None = None


class PatternTestRequest(StrictBody):
    text: str = Field(max_length=100_000)
    tools: list[Json] = Field([], description="The available tools, as in a Chat Completions request.")
    pattern: str | None = Field(None, min_length=1, max_length=MAX_PATTERN_CHARS)
    kind: Literal["literal", "regex"] = "literal"


class StopSampleQuery(BaseModel):
    premature: bool | None = None
    limit: int = Field(100, ge=1, le=MAX_SAMPLES)


class ClassifierSetting(StrictBody):
    model: str | None = Field(max_length=200)


@routes("GET", "/v1/patterns", access="admin", response=PATTERNS)
async def list_patterns(http_context: RequestContext) -> Json:
    """List the premature-stop patterns."""
    patterns = http_context.services.agents.patterns
    return {
        "data": [_describe_pattern(http_context, name, pattern) for name, pattern in patterns.all.items()],
        "unreadable": [{"name": name, "error": error} for name, error in patterns.unreadable.items()],
    }


@routes("POST", "/v1/patterns", access="admin", body=Pattern, response=PATTERN, statuses=(201,))
async def add_pattern(http_context: RequestContext) -> Response:
    """Add a pattern. Every process uses it within seconds."""
    return await _add_pattern(http_context, await http_context.parse_body(Pattern))


@routes("POST", "/v1/patterns/try", access="admin", body=PatternTestRequest, response=VERDICT)
async def match_patterns(http_context: RequestContext) -> Json:
    """Test whether a reply with this text is a premature stop. With `pattern`, test only that pattern."""
    body = await http_context.parse_body(PatternTestRequest)
    # Parse and validate the tools as in a chat request.
    chat = read_request({"messages": [{"role": "user", "content": ""}], "tools": body.tools})
    markup = await asyncio.to_thread(parse_markup, body.text, {tool.name: tool for tool in chat.tools})
    tail, pattern_id = extract_tail(body.text), None
    if body.pattern:
        reason = "announcement" if try_pattern(Pattern(pattern=body.pattern, kind=body.kind), tail) else None
    elif not (reason := "markup" if markup.calls else markup.stop_reason):
        pattern_id = await http_context.services.agents.patterns.find_match(tail)
        reason = pattern_id and "announcement"
    return {"premature": bool(reason), "reason": reason, "pattern_id": pattern_id, "ending": tail}


@routes("PATCH", "/v1/patterns/{id}", access="admin", body=PatternChange, response=PATTERN)
async def update_pattern(http_context: RequestContext) -> Json:
    """Edit, disable or enable a pattern."""
    patterns, name = http_context.services.agents.patterns, http_context.request.path_params["id"]
    change = (await http_context.parse_body(PatternChange)).model_dump(exclude_none=True)
    pattern = (await patterns.get(name)).model_copy(update=change)
    await patterns.put(name, pattern)
    return _describe_pattern(http_context, name, pattern)


@routes("DELETE", "/v1/patterns/{id}", access="admin", response=define_object("DeletedPattern", deleted=str))
async def delete_pattern(http_context: RequestContext) -> Json:
    """Delete a pattern. A built-in pattern is reset to its default."""
    await http_context.services.agents.patterns.remove(name := http_context.request.path_params["id"])
    return {"deleted": name}


@routes("GET", "/v1/endings", query=StopSampleQuery, response=define_object("Endings", data=define_list(STOP_SAMPLE)))
async def list_stop_samples(http_context: RequestContext) -> Json:
    """List your endings that wait for review, newest first. An admin gets everyone's."""
    query = http_context.parse_query(StopSampleQuery)
    samples = await http_context.services.agents.stop_samples.list_samples(http_context.principal.owner_filter)
    matching = [sample for sample in samples if query.premature in (None, sample.premature)]
    return {"data": [sample.model_dump(exclude=HIDDEN_FIELDS) for sample in matching[: query.limit]]}


@routes("GET", "/v1/endings/classifier", access="admin", response=ClassifierSetting)
async def get_classifier(http_context: RequestContext) -> Json:
    """Get the model that classifies endings."""
    return {"model": await http_context.services.agents.stop_samples.get_classifier()}


@routes("PUT", "/v1/endings/classifier", access="admin", body=ClassifierSetting, response=ClassifierSetting)
async def set_classifier(http_context: RequestContext) -> Json:
    """Set the model that classifies endings, including queued ones. Null disables classification."""
    services, model = http_context.services, (await http_context.parse_body(ClassifierSetting)).model or None
    services.registry.check_names([("model", model)] if model else [])
    await services.agents.stop_samples.set_classifier(model)
    for sample in await services.agents.stop_samples.list_samples(None) if model else []:
        if sample.premature is None:
            enqueue_classification(services, sample)
    return {"model": model}


@routes("POST", "/v1/endings/{id}/promote", access="admin", body=PatternChange, response=PATTERN, statuses=(201,))
async def promote_stop_sample(http_context: RequestContext) -> Response:
    """Create a pattern from an ending, and dequeue it and its duplicates. The body may override the pattern."""
    has_body = http_context.headers.get("content-length", "0") != "0" or "transfer-encoding" in http_context.headers
    change = await http_context.parse_body(PatternChange) if has_body else PatternChange()
    sample = await _get_stop_sample(http_context)
    if not (change.pattern or sample.suggestion):
        raise build_field_error("pattern", "this ending suggests none, since it is a question, code or a secret")
    pattern = Pattern.model_validate({"pattern": sample.suggestion} | change.model_dump(exclude_none=True))
    if not try_pattern(pattern, extract_tail(sample.tail)):
        raise build_field_error("pattern", "it does not match this ending")
    response = await _add_pattern(http_context, pattern)
    for other in await http_context.services.agents.stop_samples.list_samples(None):
        if other.id == sample.id or other.tail == sample.tail:  # a model often repeats the same ending
            await http_context.services.agents.stop_samples.remove(other)
    return response


@routes("DELETE", "/v1/endings/{id}", response=define_object("DeletedEnding", deleted=int))
async def dismiss_stop_sample(http_context: RequestContext) -> Json:
    """Remove an ending from the review queue."""
    await http_context.services.agents.stop_samples.remove(sample := await _get_stop_sample(http_context))
    return {"deleted": sample.id}


async def _add_pattern(http_context: RequestContext, pattern: Pattern) -> Response:
    return build_json_response(
        _describe_pattern(http_context, await http_context.services.agents.patterns.add(pattern), pattern), 201
    )


def _describe_pattern(http_context: RequestContext, name: str, pattern: Pattern) -> Json:
    too_slow = http_context.services.agents.patterns.is_too_slow(pattern)
    origin = {"built_in": name in DEFAULT_PATTERNS, "changed": DEFAULT_PATTERNS.get(name, pattern) != pattern}
    return {"id": name, **pattern.model_dump(), **origin, "too_slow": too_slow}


async def _get_stop_sample(http_context: RequestContext) -> StopSample:
    raw_id = http_context.request.path_params["id"]
    sample_id = int(raw_id) if raw_id.isdecimal() and len(raw_id) < 20 else 0
    return await http_context.services.agents.stop_samples.get(sample_id, http_context.principal.owner_filter)
