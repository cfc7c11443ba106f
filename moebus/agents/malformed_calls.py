"""Detect a reply that is filler, or a tool call in no chat template's markup. Neither is ever executed."""

import re
from collections.abc import Mapping

import orjson

from moebus.core.chat import Tool

HEAD_CHARS = 300
_FILLER = re.compile(
    r"(?:[\s.…]|<[|｜][^<>]{1,40}>|</?(?:s|think|eos|end_of_turn)>"
    r"|[(\[](?:no (?:content|response|reply)|empty(?: \w+)?)[)\]])*+",
    re.IGNORECASE,
)
# A code block is a quotation, unless it is the entire reply or its language tag marks a tool call.
_CODE_BLOCK = re.compile(r"(?:\A```(?:json)?|^```tool_\w+)\n((?:(?!```).)*+)(?:```)?\Z", re.DOTALL | re.MULTILINE)
_TAG = re.compile(r".*</([\w.-]+)>|<([\w.-]+) [^<>]*/>")
# The text allowed before a tool's name, and between the name and the first argument.
_SEPARATOR = (
    r"(?:[^\w`]|_|(?i:tool|function|call(?:s|ing|ed)?|us(?:e|ing)|action|name|type|print|default_api|assistant|to|with"
    r"|arg(?:ument)?s|param(?:eter)?s|input|json)s?(?![^\W_]))*+"
)
_CALL_PREFIX = re.compile(rf"{_SEPARATOR}|(?:[<\[{{]|\w+[\[{{])[^`]*")  # or anything, if the text starts like markup
_WORD = re.compile(r"[\w-]+")
_FIRST_ARGUMENT = re.compile(rf"""\((?:\w+=|["'].*\)\W*$)|{_SEPARATOR}(\w+)\\?["']?\s*[:=>]""")


def is_filler(text: str) -> bool:
    """Whether `text` is only dots, special tokens, or a client's placeholder for an empty turn."""
    return len(text) < HEAD_CHARS and _FILLER.fullmatch(text) is not None


def ends_in_malformed_call(text: str, tools: Mapping[str, Tool]) -> bool:
    text = text.strip()
    block = _CODE_BLOCK.search(text)
    last = block[1].strip() if block else text.rpartition("\n\n")[2]
    if "```" in last or last.startswith((">", "    ", "\t")) or (block and last.startswith(("<", "[TOOL_CALLS]"))):
        return False
    line = last.rpartition("\n")[2]
    if (tag := _TAG.fullmatch(line)) and (tag[1] or tag[2]) in tools:
        return True
    if any(_starts_call(part[:HEAD_CHARS], tools) for part in (last, line)):
        return True
    return last.startswith("{") and _is_only_arguments(last if block else text, tools)


def _starts_call(text: str, tools: Mapping[str, Tool]) -> bool:
    for word in _WORD.finditer(text):
        if word[0] in tools and _CALL_PREFIX.fullmatch(text, 0, word.start()):
            argument = _FIRST_ARGUMENT.match(text, word.end())
            if argument and (argument[1] is None or argument[1] in get_properties(tools[word[0]])):
                return True
    return False


def _is_only_arguments(text: str, tools: Mapping[str, Tool]) -> bool:
    try:
        keys = orjson.loads(text).keys()
    except ValueError, AttributeError:
        return False
    return bool(keys) and any(keys <= get_properties(tool).keys() for tool in tools.values())


def get_properties(tool: Tool | None) -> dict[str, object]:
    properties = tool and tool.parameters.get("properties")
    return properties if isinstance(properties, dict) else {}
