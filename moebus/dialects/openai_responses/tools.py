"""Convert between the Responses API's free-form tools and namespaces and the plain functions of other dialects."""

import orjson

from moebus.core.chat import ChatRequest, Tool
from moebus.core.digest import digest
from moebus.dialects.common.history import parse_arguments
from moebus.dialects.common.validation import get_extra, get_field, parse_items, require_field
from moebus.dialects.protocols import Json, drop_nulls

CALL_TYPES = ("function_call", "custom_tool_call")
MAX_NAME_CHARS = 64
FREE_FORM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


def read_flat_name(call: Json) -> str:
    return flatten_name(get_field(call, "namespace", str), require_field(call, "name", str))


def flatten_name(namespace: str | None, name: str) -> str:
    if not namespace or namespace == "functions":
        return name
    flat = f"{namespace.removesuffix('__')}__{name}"
    return flat if len(flat) <= MAX_NAME_CHARS else f"{flat[: MAX_NAME_CHARS - 9]}_{digest(flat)[:8]}"


def wrap_free_form(text: str) -> str:
    return orjson.dumps({"input": text}).decode()


def unwrap_free_form(arguments: str) -> str:
    """A model may misname the single argument, or send the text without JSON."""
    fields = parse_arguments(arguments)
    text = next(iter(fields.values())) if len(fields) == 1 else fields.get("input")
    return text if isinstance(text, str) else arguments


def read_tools(name: str, declared: list[Json], hosted: list[Json], namespace: Json | None = None) -> list[Tool]:
    """Tools that only OpenAI can run, such as its web search, are added to `hosted`."""

    def read(tool: Json) -> list[Tool]:
        kind = require_field(tool, "type", str)
        if kind == "namespace" and not namespace:
            require_field(tool, "name", str)
            return read_tools("tools", require_field(tool, "tools", list), hosted, get_extra(tool, ("tools",)))
        if kind in ("function", "custom"):
            return [_read_tool(tool, namespace)]
        hosted.append(tool)
        return []

    return [tool for tools in parse_items(name, declared, read) for tool in tools]


def _read_tool(declared: Json, namespace: Json | None) -> Tool:
    name = flatten_name(namespace["name"] if namespace else None, require_field(declared, "name", str))
    tool = Tool(name, get_field(declared, "description", str) or "", strict=get_field(declared, "strict", bool))
    if declared["type"] == "custom":
        grammar = (get_field(declared, "format", dict) or {}).get("definition")
        tool.description += "\n\nPut the text in the `input` argument."
        tool.description += f" It must follow this grammar:\n{grammar}" if grammar else ""
        tool.parameters, tool.extra = FREE_FORM_SCHEMA, get_extra(declared, ("namespace",))
    else:
        tool.parameters = get_field(declared, "parameters", dict) or tool.parameters
        tool.extra = get_extra(declared, ("description", "parameters", "strict", "namespace"))
    if namespace:
        tool.extra = {**(tool.extra or {}), "namespace": namespace}
    return tool


def write_tools(tools: list[Tool], same_dialect: bool) -> list[Json]:
    output: list[Json] = []
    namespaces: dict[str, list[Json]] = {}
    for tool in tools:
        fields = dict(tool.extra or {}) if same_dialect else {}
        namespace = fields.pop("namespace", None)
        if fields.get("type") != "custom":
            # `strict` defaults to true in Responses, and to false in the other dialects.
            strict = tool.strict if same_dialect else bool(tool.strict)
            function = {"name": tool.name, "description": tool.description or None, "parameters": tool.parameters}
            fields = drop_nulls({"type": "function", **function, "strict": strict}) | fields
        if namespace and namespace["name"] not in namespaces:
            output.append({**namespace, "tools": namespaces.setdefault(namespace["name"], [])})
        (namespaces[namespace["name"]] if namespace else output).append(fields)
    return output


def get_declaration(name: str, tools: list[Tool]) -> tuple[bool, Json]:
    """Return whether the client declared function `name` as a free-form tool, and its declared name and namespace."""
    extra = next((tool.extra for tool in tools if tool.name == name), None) or {}
    names = {"name": extra.get("name", name), "namespace": extra.get("namespace", {}).get("name")}
    return extra.get("type") == "custom", drop_nulls(names)


def write_tool_choice(request: ChatRequest, same_dialect: bool = True) -> Json | str | None:
    choice = request.tool_choice
    if same_dialect and "tool_choice" in request.extra:
        return dict(request.extra["tool_choice"])
    if not (choice and choice.name):
        return choice.mode if choice else None
    free_form, names = get_declaration(choice.name, request.tools if same_dialect else [])
    return {"type": "custom" if free_form else "function", **names}
