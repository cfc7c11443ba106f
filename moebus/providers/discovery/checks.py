"""The checks of `moebus check`: each endpoint's model listing, and with `--live` each model's capabilities."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import orjson

from moebus.core.caller import Caller
from moebus.core.chat import ChatRequest, Message, ResponseFormat, Text, Tool
from moebus.core.errors import MoebusError
from moebus.core.response import Delta, DeltaSink, Reply, Usage
from moebus.providers.adapters.base import ModelCapabilities
from moebus.providers.failover.errors import UPSTREAM_ERRORS, classify_error
from moebus.providers.gateway import ModelGateway
from moebus.providers.targets import Provider, Route, Target, make_target

LIVE_CHECK_TIMEOUT_S = 180.0
OUTPUT_TOKENS = 200
THINKING_TOKENS = 2048
CACHED_LINES = 300  # about 15 tokens each, which exceeds every vendor's minimum for prompt caching
NUMBER = {"type": "number"}
ADD_TOOL = Tool(
    "add", "Add two numbers.", {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
)
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}

CheckStatus = Literal["OK", "FAIL", "n/a"]


@dataclass(slots=True, frozen=True)
class CheckResult:
    subject: str
    status: CheckStatus
    detail: str = ""


async def check_endpoint(gateway: ModelGateway, provider: Provider, targets: list[Target]) -> list[CheckResult]:
    """Fetch the endpoint's model listing, which is free, and verify that it contains the endpoint's `targets`."""
    endpoint_targets = [target for target in targets if target.provider is provider]
    adapter, names = gateway.client.adapters[provider.name], None
    try:
        names = await adapter.list_models(gateway.client.transport)
    except UPSTREAM_ERRORS as error:
        failure = classify_error(error, make_target("", provider))
        if failure.status not in (404, 405):
            return [
                CheckResult(provider.name, "FAIL" if endpoint_targets else "n/a", f"cannot be used: {failure.reason}")
            ]
    results = [CheckResult(provider.name, "OK", "answers" if names is not None else "answers, but lists no models")]
    for target in endpoint_targets:
        caps = await gateway.get_capabilities(target)
        if names is None or caps.preset.accepts_any_model or adapter.is_listed(target.model, names):
            results.append(CheckResult(f"  {target.name}", "OK", _describe_model(gateway, target, caps)))
        else:
            hint = f"Run `ollama pull {target.model}`." if caps.num_ctx else f"It has {', '.join(names[:8]) or 'none'}."
            results.append(CheckResult(f"  {target.name}", "FAIL", f"not on the endpoint's list of models. {hint}"))
    return results


def _describe_model(gateway: ModelGateway, target: Target, caps: ModelCapabilities) -> str:
    # Price a small call, since some vendors charge a higher rate for long inputs.
    rates = [gateway.compute_cost(target, usage) for usage in (Usage(1000, 0), Usage(0, 1000))]
    price = " / ".join(f"${rate * 1000:.4g}" for rate in rates if rate is not None) + " a million tokens"
    features = [name for name in ("tools", "structured", "reasoning", "vision", "caching") if getattr(caps, name)]
    location, window = (
        "local" if target.local else "hosted",
        f"{caps.context_window:,}" if caps.context_window else "unknown",
    )
    return ", ".join([location, f"window {window}", "price unknown" if None in rates else price, *features])


class _LiveChecks:
    """Each check returns a status and a detail message. The instance is also the sink of `check_stream`."""

    def __init__(self, gateway: ModelGateway, target: Target, caps: ModelCapabilities) -> None:
        caller = Caller(next(iter(target.provider.settings.owners), "check"))
        self._chat = partial(gateway.chat, Route(target.name, (target,)), caller=caller)
        self._cache_control = gateway.client.adapters[target.endpoint_name].cache_control
        self._caps = caps
        self._streamed: list[str] = []

    async def send(self, delta: Delta) -> None:
        self._streamed.append(delta.text)

    def restart(self) -> bool:
        self._streamed.clear()
        return True

    async def check_basic(self) -> tuple[CheckStatus, str]:
        return _to_status((await self._send_prompt("Say hello in three words.")).text.strip(), "the answer was empty")

    async def check_stream(self) -> tuple[CheckStatus, str]:
        await self._send_prompt("Count from one to five.", sink=self)
        return _to_status("".join(self._streamed).strip(), "no text was streamed")

    async def check_tools(self) -> tuple[CheckStatus, str]:
        calls = (await self._send_prompt("Use the add tool to find the sum of 7 and 5.", tools=[ADD_TOOL])).tool_calls
        with suppress(ValueError, LookupError, TypeError):
            arguments = orjson.loads(calls[0].arguments)
            if calls[0].name == ADD_TOOL.name and {float(arguments["a"]), float(arguments["b"])} == {7, 5}:
                return "OK", "through the prompt, as it has no tools of its own" if self._caps.tools is False else ""
        return "FAIL", "it called the tool wrongly" if calls else "it did not call the tool"

    async def check_structured(self) -> tuple[CheckStatus, str]:
        reply = await self._send_prompt(
            "Name the capital of France, as JSON.", response_format=ResponseFormat(CITY_SCHEMA)
        )
        return _to_status(reply.finish == "stop", "the JSON was cut off")  # the gateway validated any complete reply

    async def check_caching(self) -> tuple[CheckStatus, str]:
        if not self._caps.caching or (self._caps.context_window or 8192) < 8192:
            return "n/a", ""
        rules = "\n".join(
            f"Shelf {n} of the warehouse holds {n * 7 % 90} crates of spare parts." for n in range(CACHED_LINES)
        )
        system = Message("system", [Text(rules, self._cache_control)])
        for shelf in (3, 4):
            messages = [system, Message.from_text("user", f"How many crates does shelf {shelf} hold?")]
            if (await self._send_prompt("", messages=messages)).usage.cache_read_tokens:
                return "OK", ""
        return "n/a", "it reported no cached tokens, as free plans and some servers do not"

    async def check_reasoning(self) -> tuple[CheckStatus, str]:
        if self._caps.reasoning is False:
            return "n/a", ""
        reply = await self._send_prompt("What is 17 times 23?", effort="low", max_tokens=THINKING_TOKENS)
        return ("OK", "") if reply.reasoning or reply.usage.reasoning_tokens else ("n/a", "it showed no thinking")

    async def _send_prompt(self, question: str, sink: DeltaSink | None = None, **changes: Any) -> Reply:
        request = ChatRequest(
            [Message.from_text("user", question)], max_tokens=OUTPUT_TOKENS, temperature=0, effort="none"
        )
        return await self._chat(replace(request, **changes), sink=sink)


LIVE_CHECKS = "basic", "stream", "tools", "structured", "caching", "reasoning"  # each names a `check_` method


async def check_model(gateway: ModelGateway, target: Target) -> list[CheckResult]:
    """Return one result for each of LIVE_CHECKS. If the first fails, the others are skipped."""
    checks, results = _LiveChecks(gateway, target, await gateway.get_capabilities(target)), list[CheckResult]()
    for name in LIVE_CHECKS:
        try:
            async with asyncio.timeout(LIVE_CHECK_TIMEOUT_S):
                skipped = results and results[0].status == "FAIL"
                result = ("n/a", "") if skipped else await getattr(checks, f"check_{name}")()
                results.append(CheckResult(name, *result))
        except (MoebusError, TimeoutError) as error:
            results.append(CheckResult(name, "FAIL", str(error) or f"no answer within {LIVE_CHECK_TIMEOUT_S:g} s"))
    return results


def _to_status(condition: object, failure_detail: str) -> tuple[CheckStatus, str]:
    return ("OK", "") if condition else ("FAIL", failure_detail)
