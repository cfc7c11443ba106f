import json
import random

import pytest

from moebus.agents.markup_detector import MarkupDetector
from moebus.agents.markup_parser import parse_markup
from moebus.core.chat import Tool

PROPERTIES = {"path": {"type": "string"}, "line": {"type": "integer"}, "mode": {"enum": ["text", "hex"]}}
TOOLS = {"read": Tool("read", parameters={"type": "object", "properties": PROPERTIES, "required": ["path"]})}
ARGUMENTS = '{"path": "007", "line": 3}'
CALL = f'{{"name": "read", "arguments": {ARGUMENTS}}}'
MARKUP_FORMATS = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>{CALL}",
    f"<tool_call>{CALL}</tool_call><tool_response>made up</tool_response> So it works.",
    f'<tool_call>{{"name": "read", "arguments": {json.dumps(ARGUMENTS)}}}</tool_call>',
    "<tool_call>\n<function=read>\n<parameter=path>\n007\n</parameter>\n<parameter=line>\n3\n</parameter>\n</function>",
    '<invoke name="read"><parameter name="path">007</parameter><parameter name="line">3</parameter></invoke>',
    "<tool_call>read\n<arg_key>path</arg_key><arg_value>007</arg_value>"
    "<arg_key>line</arg_key><arg_value>3</arg_value></tool_call>",
    f"<function=read>{ARGUMENTS}</function>",
    f"[TOOL_CALLS][{CALL}]",
    f"[TOOL_CALLS]read[ARGS]{ARGUMENTS}",
    f"<|python_tag|>{CALL}<|eom_id|>",
    f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    f"<|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    CALL,
    f'{{"type": "function", "name": "read", "parameters": {ARGUMENTS}}}',
]


@pytest.mark.parametrize("markup", MARKUP_FORMATS)
def test_markup_is_parsed_as_tool_call_unless_quoted(markup):
    parsed = parse_markup(f"Here goes.\n{markup}", TOOLS)
    assert (parsed.prose, parsed.calls) == ("Here goes.\n", [("read", '{"path":"007","line":3}')])
    for quoted in (
        f"```\n{markup}\n```",
        f"1. Like so:\n   ~~~xml\n{markup}\n   ~~~",
        f"````md\n```\n{markup}\n```\n````",
        f"```\n{markup}",
        "It writes `{}`.".format(markup.replace("\n", "")),
        "> " + markup.replace("\n", "\n> "),
        "    " + markup.replace("\n", "\n    "),
    ):
        parsed = parse_markup(quoted, TOOLS)
        assert (parsed.prose, parsed.calls, parsed.is_invalid) == (quoted, [], False)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "erase", "arguments": {"path": "a"}}',
        '{"name": "read", "arguments": {}}',
        '{"name": "read", "arguments": {"path": 1}}',
        '{"name": "read", "arguments": {"path": "a", "mode": "all"}}',
        '{"name": "read", "arguments": {"path": "a"',
        '{"name": "read", "arguments": {"path": "a", "scale": NaN}}',
        '{"name": "read", "arguments": {"path": "\\ud800"}}',
        CALL + '</tool_call><tool_call>{"name": "read", "argu',
        "[" * 5000,
    ],
    ids=lambda call: call[-30:],
)
def test_invalid_tool_call_is_rejected(call):
    parsed = parse_markup(f"<tool_call>{call}", TOOLS)
    assert (parsed.calls, parsed.is_invalid) == ([], True)


@pytest.mark.parametrize(
    ("text", "is_malformed_call"),
    [
        ('read(path="a")', True),
        (f"```json\n{CALL}\n```", True),
        ('{"tool": "read", "args": {"path": "a"}}', True),
        (ARGUMENTS, True),
        (f"A call looks like this:\n\n```json\n{CALL}\n```", False),
        ('`read(path="a")`', False),
        ('open(path="a")', False),
        ('{"path": "a", "size": 3}', False),
    ],
)
def test_call_without_template_markup_is_flagged_but_not_parsed(text, is_malformed_call):
    parsed = parse_markup(text, TOOLS)
    assert (parsed.prose, parsed.calls, parsed.has_malformed_call) == (text, [], is_malformed_call)


def test_infinity_parameter_stays_a_string():
    markup = "<function=read><parameter=path>a</parameter><parameter=title>Infinity</parameter></function>"
    assert parse_markup(markup, TOOLS).calls == [("read", '{"path":"a","title":"Infinity"}')]


def test_truncated_markup_yields_complete_call_or_none():
    for markup in MARKUP_FORMATS:
        for end in range(len(markup)):
            assert parse_markup(markup[:end], TOOLS).calls in ([], [("read", '{"path":"007","line":3}')]), markup[:end]


def test_emitted_text_is_independent_of_chunk_boundaries():
    rng = random.Random(6)
    fragments = [
        *MARKUP_FORMATS,
        "```",
        "`",
        "``",
        "~~~",
        "\n",
        "\n",
        "\n\n",
        "> ",
        "    ",
        "a < b",
        "[1]",
        "{",
        "<tool",
        "Words. ",
    ]
    for _ in range(1500):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 7)))
        offsets = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 80])))
        unsplit_detector, split_detector = MarkupDetector(), MarkupDetector()
        emitted = "".join(
            split_detector.feed(text[start:end]) for start, end in zip([0, *offsets], [*offsets, None], strict=True)
        )
        assert (emitted, split_detector.buffered) == (unsplit_detector.feed(text), unsplit_detector.buffered), text
        assert emitted + split_detector.buffered == text
        assert parse_markup(text, TOOLS).prose.startswith(emitted), text
