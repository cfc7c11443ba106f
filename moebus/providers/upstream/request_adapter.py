"""Adapt a request to one model on one server, and find the parameter that a server has rejected."""

import re
from dataclasses import dataclass, replace
from typing import get_args

from moebus.core.chat import ChatRequest, Effort
from moebus.dialects.parameters import check_for_upstream, get_verbosity_instruction
from moebus.dialects.protocols import ReplyReader, UpstreamRequest
from moebus.providers.adapters.base import Adapter, ModelCapabilities
from moebus.providers.failure import AttemptError
from moebus.providers.targets import Target
from moebus.providers.upstream.json_schema import simplify_schema
from moebus.providers.upstream.prompted_tools import move_tools_to_prompt
from moebus.providers.upstream.structured_output import add_instruction, add_schema_prompt

EFFORT_LEVELS: tuple[str, ...] = get_args(Effort)
EXTRA_THINKING_TOKENS = 1024  # added to `max_tokens` if thinking cannot be disabled
OPTIONAL_FIELDS = (
    *("stream_options", "parallel_tool_calls", "temperature", "top_p", "user", "store", "metadata"),
    *("prompt_cache_key", "safety_identifier", "service_tier"),
)
_UNSUPPORTED = re.compile(
    r"unsupported|not support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated|unavailable", re.I
)
_THINKING = re.compile(r"reasoning|think|chat_template_kwargs|effort", re.IGNORECASE)
_FORMAT = re.compile(r"response_format|json_schema|structured output", re.IGNORECASE)
_NO_TOOLS = re.compile(r"not support (tools|tool use|function)|enable-auto-tool-choice|--jinja|that support tool", re.I)


@dataclass(slots=True)
class AdaptedRequest:
    request: ChatRequest
    reader: ReplyReader
    outgoing: UpstreamRequest
    prompted: bool  # the tools are described in the prompt
    reasoning_effort: str | None  # the reasoning effort that is sent, if any
    single_call: bool  # `parallel_tool_calls` is false and the upstream is not told, so later calls must be removed


def adapt_request(
    request: ChatRequest,
    adapter: Adapter,
    target: Target,
    caps: ModelCapabilities,
    rejected: frozenset[str],
    max_output: int | None,
    stream: bool,
) -> AdaptedRequest:
    """`max_output` is the output token count that fits. `rejected` holds the previously rejected parameters."""
    preset, family = caps.preset, target.family
    original = request
    prompted = (caps.tools is False or "tools" in rejected) and request.uses_tools
    if request.response_format:
        request = _adapt_format(request, caps, rejected, prompted)
    request = move_tools_to_prompt(request) if prompted else request
    requested = request.effort if target.spec.reasoning_effort == "inherit" else target.spec.reasoning_effort
    effort = _find_nearest_effort(requested, family.efforts) if requested and caps.reasoning is not False else None
    effort = None if f"thinking={effort}" in rejected else effort
    request = replace(request, model=target.model, stream=stream and not prompted, effort=effort)
    request.max_tokens = request.max_tokens or target.spec.max_output_tokens
    if request.max_tokens:
        extra = EXTRA_THINKING_TOKENS if requested == "none" and effort != "none" and caps.reasoning else 0
        request.max_tokens = min(filter(None, (request.max_tokens + extra, caps.max_output, max_output)))
    if family.fixed_sampling:
        request.temperature = request.top_p = None
    elif request.temperature is not None and not request.dialect:  # an internal call
        request.temperature = max(request.temperature, family.min_temperature)
    if request.tools and caps.parallel_tools is False:
        request.parallel_tool_calls = False
    if preset.core_schema_only:
        request.tools = [replace(tool, parameters=simplify_schema(tool.parameters)) for tool in request.tools]
    needs_token = requested == "none" and preset.thinking in ("effort", "object") and not request.dialect
    if needs_token and family.disable_thinking_token:
        request = add_instruction(request, family.disable_thinking_token)
    dialect_name = adapter.select_dialect(request, target)
    check_for_upstream(original, dialect_name, preset.unsupported_fields)
    if request.dialect != dialect_name and (instruction := get_verbosity_instruction(request)):
        request = add_instruction(request, instruction)
    outgoing, reader = adapter.build_chat_request(request, dialect_name, target, caps, rejected)
    outgoing.headers |= preset.headers
    for name in (*preset.unsupported_fields, *rejected.intersection(OPTIONAL_FIELDS)):
        outgoing.body.pop(name, None)
    is_enforced = adapter.limits_parallel_calls or "parallel_tool_calls" in outgoing.body
    single_call = original.parallel_tool_calls is False and not is_enforced
    return AdaptedRequest(request, reader, adapter.authorize(outgoing), prompted, effort, single_call)


def _adapt_format(
    request: ChatRequest, caps: ModelCapabilities, rejected: frozenset[str], prompted: bool
) -> ChatRequest:
    assert request.response_format
    schema = request.response_format.schema
    conflicts_with_tools = request.tools and (prompted or not caps.preset.format_with_tools)
    if caps.structured is False or "json_object" in rejected or conflicts_with_tools:
        return add_schema_prompt(request, json_mode=False)
    if schema and "json_schema" in rejected:
        return add_schema_prompt(request, json_mode=True)
    if schema and caps.preset.core_schema_only:
        return replace(request, response_format=replace(request.response_format, schema=simplify_schema(schema)))
    return request


def _find_nearest_effort(effort: Effort, levels: list[Effort]) -> Effort:
    """On a tie, choose the higher level. Requested thinking is never turned off."""
    if not levels or effort in levels:
        return effort
    index = EFFORT_LEVELS.index(effort)
    thinking: list[Effort] = [level for level in levels if level != "none"]
    return min(thinking, key=lambda level: (abs(EFFORT_LEVELS.index(level) - index), -EFFORT_LEVELS.index(level)))


def find_unsupported_parameter(adapted: AdaptedRequest, failure: AttemptError) -> str | None:
    """Return the optional parameter that `failure` names, so that a retry without it gets an equivalent answer."""
    if failure.kind not in ("invalid", "unfit") and failure.status not in (404, 500):
        return None
    reason, body, response_format = failure.reason, adapted.outgoing.body, adapted.request.response_format
    if adapted.request.tools and _NO_TOOLS.search(reason):
        return "tools"
    if failure.kind == "failing":
        return None
    if "max_tokens" in body and "max_completion_tokens" in reason and _UNSUPPORTED.search(reason):
        return "max_tokens"
    # Anthropic's clients recover from its errors themselves.
    if "said" in failure.details and adapted.request.dialect == "messages":
        return None
    if _UNSUPPORTED.search(reason):
        subject = re.split("reasoning_effort|chat_template_kwargs", reason)[0]  # a list of good fields may follow
        if response_format and _FORMAT.search(subject):
            return "json_schema" if response_format.schema else "json_object"
        if named := [name for name in OPTIONAL_FIELDS if name in body and re.search(rf"\b{name}\b", subject)]:
            return named[0]
    # Checked last, since thinking is often named only as the reason why another parameter is rejected.
    return f"thinking={adapted.reasoning_effort}" if adapted.reasoning_effort and _THINKING.search(reason) else None


def hash_request_shape(request: ChatRequest) -> int:
    """A server may reject one schema, or thinking with a forced tool, so rejections are cached per request shape."""
    schema = request.response_format and repr(request.response_format.schema)
    choice = request.tool_choice.mode if request.tool_choice else "auto"
    return hash((schema, request.uses_tools and (choice, request.messages[-1].role)))
