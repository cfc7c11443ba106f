"""Reject, by name, a request parameter that its destination does not support.

An upstream of the client's dialect gets every field, and decides for itself. The tables here cover a template and an
upstream of another dialect. They omit fields that cannot change the reply, such as cache hints and metadata.
"""

from collections.abc import Collection, Iterator
from typing import Any

from moebus.core.chat import ChatRequest
from moebus.core.errors import ErrorInfo, MoebusError, build_field_error
from moebus.dialects.protocols import Json

# Each table maps a parameter to the values that request nothing. Null and empty values never do.
SAMPLING: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "logit_bias": (),
    "top_k": (0, -1),
    "min_p": (0,),
}
# These add to the reply something that only the client's own dialect can carry.
REPLY_OPTIONS: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "modalities": (["text"],),
    "audio": (),
    "functions": (),
    "function_call": ("none", "auto"),
    "moderation": (),
}
UNTRANSLATABLE: dict[str, tuple[Any, ...]] = {
    **REPLY_OPTIONS,
    "service_tier": ("auto", "default", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "n": (1,),
    "best_of": (1,),
    "min_tokens": (0,),
    **dict.fromkeys(("echo", "ignore_eos", "continue_final_message"), (False,)),
    # Chat Completions and Responses
    **dict.fromkeys(("prediction", "web_search_options", "prompt", "image", "access_programs"), ()),
    **dict.fromkeys(("background_options", "storage_routing"), ()),
    # Messages
    **dict.fromkeys(("container", "mcp_servers", "compaction", "fallbacks", "fallback_credit_token"), ()),
    **dict.fromkeys(("billing_policy", "resumption", "thread", "server_timeout_minutes", "output_format"), ()),
    # Extensions of vLLM, llama.cpp and OpenRouter
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("grammar", "json_schema", "chat_template_kwargs", "stop_token_ids", "bad_words"), ()),
    **dict.fromkeys(("models", "provider", "plugins"), ()),
    # Fields of one dialect in a request of another, whose parser leaves them in `extra`
    **dict.fromkeys(("seed", "stop", "stop_sequences", "response_format", "max_tokens", "reasoning_effort"), ()),
}
_ALL_PARAMETERS = SAMPLING | UNTRANSLATABLE
SAMPLING_BY_DIALECT: dict[str, Collection[str]] = {
    "chat": SAMPLING,
    "messages": ("top_k",),
    "responses": (),
    "ollama": SAMPLING.keys() - {"logit_bias"},
}
SEEDED_DIALECTS = ("chat", "ollama")
# Coding agents offer these hosted tools by default, and a model is free not to call them.
OPTIONAL_TOOL_TYPES = ("web_search", "tool_search", "advisor", "image_generation")
VERBOSITY_INSTRUCTIONS = {"low": "Keep your answer brief.", "high": "Give a thorough and detailed answer."}


def check_for_template(request: ChatRequest) -> None:
    """Sampling parameters are checked later, against each model that gets them."""
    _reject_first(_find_untranslatable(request), "a template")


def check_for_job(request: ChatRequest) -> None:
    _reject_first(_find_requested(request.extra, REPLY_OPTIONS), "a job's result")


def check_for_upstream(request: ChatRequest, dialect: str, dropped: Collection[str]) -> None:
    """`dropped` names the fields that the upstream's vendor rejects."""
    unsupported = [name for name in _find_requested(request.extra, _ALL_PARAMETERS) if name in dropped]
    is_seeded = request.seed is not None and request.seed >= 0  # a negative `seed` requests a random one
    if is_seeded and (dialect not in SEEDED_DIALECTS or "seed" in dropped):
        unsupported.append("seed")
    if request.dialect != dialect:
        unsupported += _find_untranslatable(request)
        supported = SAMPLING_BY_DIALECT.get(dialect, ())
        unsupported += (name for name in _find_requested(request.extra, SAMPLING) if name not in supported)
    elif requires_tool_call(request) and not (request.tools or request.extra.get("tools")):
        raise build_field_error("tool_choice", "requires a tool call, but `tools` is empty")
    _reject_first(iter(unsupported), f"this {dialect} upstream")


def is_sampling_error(error: ErrorInfo | None) -> bool:
    """A pipeline must return this error, where it would recover from a model's failure."""
    return error is not None and error.code == "invalid_request" and error.param in ("seed", *SAMPLING)


def select_sampling(extra: Json, supported: Collection[str] = SAMPLING) -> Json:
    return {name: extra[name] for name in _find_requested(extra, SAMPLING) if name in supported}


def get_verbosity_instruction(request: ChatRequest) -> str | None:
    """The prompt text that replaces `verbosity` where the field cannot be sent."""
    verbosity = request.extra.get("verbosity") or _get_nested(request.extra, "text", "verbosity")
    return VERBOSITY_INSTRUCTIONS.get(verbosity) if isinstance(verbosity, str) else None


def _reject_first(names: Iterator[str], destination: str) -> None:
    if name := next(names, None):
        message = f"{name}: not supported by {destination}. Remove it, or request a model that supports it."
        raise MoebusError("invalid_request", message, param=name.partition(" ")[0])


def _find_requested(extra: Json, table: dict[str, tuple[Any, ...]]) -> Iterator[str]:
    return (name for name, value in extra.items() if name in table and not _is_neutral(name, value, table[name]))


def _is_neutral(name: str, value: Any, neutral_values: tuple[Any, ...]) -> bool:
    if name == "web_search_options":  # an empty object enables the search
        return value is None
    return value in (None, "", [], {}, *neutral_values)


def _find_untranslatable(request: ChatRequest) -> Iterator[str]:
    extra = request.extra
    yield from _find_requested(extra, UNTRANSLATABLE)
    hosted_types = [str(tool.get("type"))[:100] for tool in extra.get("tools", ())]
    yield from (f"tools (type {kind})" for kind in hosted_types if not kind.startswith(OPTIONAL_TOOL_TYPES))
    if "tool_choice" in extra:
        yield f"tool_choice (type {extra['tool_choice']['type'][:100]})"
    if requires_tool_call(request):
        name = request.tool_choice and request.tool_choice.name
        if not any(name in (None, tool.name) for tool in request.tools):
            yield f"tool_choice (a required call of {(name or ', '.join(hosted_types) or 'no tool')[:100]})"
    if isinstance(include := extra.get("include"), list) and "message.output_text.logprobs" in include:
        yield "include (message.output_text.logprobs)"
    if _get_nested(extra, "reasoning", "mode") not in (None, "standard"):
        yield "reasoning.mode"
    if _get_nested(extra, "output_config", "task_budget"):
        yield "output_config.task_budget"
    if request.dialect == "responses" and extra.get("context_management"):
        yield "context_management"
    if request.dialect == "chat" and extra.get("reasoning"):
        yield "reasoning (use reasoning_effort)"


def requires_tool_call(request: ChatRequest) -> bool:
    return request.tool_choice is not None and request.tool_choice.mode == "required"


def _get_nested(extra: Json, parent: str, name: str) -> Any:
    fields = extra.get(parent)
    return fields.get(name) if isinstance(fields, dict) else None
