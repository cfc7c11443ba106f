"""Build the first event of a request. Every entry point calls this, so that each policy is applied once."""

import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from bus.events.requests import MAX_REQUEST_BYTES, Request, RequestReceived
from moebus.auth.api_keys import ApiKey
from moebus.core.caller import Caller, Priority
from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from stages.runtime.model_resolution import Resolution, build_resolution, find_requested_model
from stages.runtime.permissions import ModelAccessPolicy
from stages.runtime.profiles import remove_profile
from stages.runtime.services import Services

Mode = Literal["interactive", "job"]

# With these, a vendor or a proxy answers from models other than the one that was named and priced.
MODEL_OVERRIDE_FIELDS = ("models", "fallbacks", "context_window_fallbacks", "content_policy_fallbacks")


@dataclass(slots=True, frozen=True, kw_only=True)
class RequestOptions:
    """The parameters of a request other than its chat, from the entry point."""

    id: str
    owner: str
    key: ApiKey | None = None
    end_user: str | None = None  # from a header; takes precedence over the one in the body
    cache_control: str = ""
    local_only: bool = False  # the key's `local_only` applies regardless
    body_size: int = 0
    received_at: float = field(default_factory=time.time)
    force_direct: bool = False
    resolve_model: bool = True  # False when the handler selects the route, and checks it against the key
    upstream_fields: Container[str] | None = None  # forwarded unread; `chat.extra` by default
    expected: str | None = None
    reply_to: str | None = None


def build_request(services: Services, chat: ChatRequest, options: RequestOptions, mode: Mode) -> RequestReceived:
    """Raises MoebusError if a policy rejects the request. Budgets are checked later, for each model call."""
    key, is_job, cache_control = options.key, mode == "job", options.cache_control.lower()
    no_store = "no-store" in cache_control or bool(key and not key.store_bodies)
    caller = Caller(
        options.owner,
        options.end_user or chat.end_user,
        Priority.JOB if is_job else Priority.INTERACTIVE,
        key.id if key else None,
        options.local_only or bool(key and key.local_only),
        no_store=no_store,
    )
    if caller.local_only or (key and (key.models is not None or key.has_cost_budget)):
        _reject_model_overrides(chat.extra if options.upstream_fields is None else options.upstream_fields)
    resolution = Resolution(chat)
    if options.resolve_model:
        resolution = _resolve_model(ModelAccessPolicy(services, options.owner, key), chat, key.profile if key else None)
        resolution.direct |= options.force_direct
    if is_job or not resolution.direct:
        check_request_size(options.body_size)
    request = Request(
        caller,
        received_at=options.received_at,
        deadline=None if is_job else options.received_at + services.config.request_timeout_s,
        use_cache=not no_store and "no-cache" not in cache_control,
        remember=not no_store,
        repeat_regenerates="max-stale" not in cache_control,
        reply_to=options.reply_to,
        expected=options.expected,
        **vars(resolution),
    )
    return RequestReceived(id=options.id, owner=options.owner, request=request)


def build_replay_request(services: Services, recorded: Request, *, resolve_model: bool) -> Request:
    """A copy with a new deadline and no key, so that it is charged to no budget.

    With `resolve_model` it gets the current template and profile of its `model`, if that still resolves to any.
    """
    caller = replace(recorded.caller, key_id=None, priority=Priority.BACKGROUND)
    request = replace(recorded, caller=caller, deadline=time.time() + services.config.request_timeout_s)
    if resolve_model and recorded.template:
        with suppress(MoebusError):
            policy = ModelAccessPolicy(services, caller.owner, None)
            resolution = _resolve_model(policy, remove_profile(recorded), recorded.profile_name)
            if resolution.profile == recorded.profile:
                resolution.chat = recorded.chat
            if resolution.template:
                return replace(request, **vars(resolution))
    return request


def check_request_size(body_size: int) -> None:
    """The limit for a request that is published to the bus."""
    if body_size > MAX_REQUEST_BYTES:
        raise MoebusError("too_large", f"The request body is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB.")


def _resolve_model(policy: ModelAccessPolicy, chat: ChatRequest, default_profile: str | None) -> Resolution:
    name, model = find_requested_model(policy.services, chat, policy.owner, default_profile)
    return build_resolution(policy.services, chat, policy.owner, name, policy.require_model(name, model))


def _reject_model_overrides(fields: Container[str]) -> None:
    if name := next((name for name in MODEL_OVERRIDE_FIELDS if name in fields), None):
        message = f"{name}: other models may not be named under a model list, a cost budget or `local_only`."
        raise MoebusError("forbidden", message, param=name)
