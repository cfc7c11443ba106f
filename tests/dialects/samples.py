"""A request body per dialect with every content type, and an unknown field at every level that allows one."""

from tests.dialects.clients import PNG, PNG_URL, SCHEMA, build_tool_result, build_tool_use

UNKNOWN_FIELD = {"novelty": [1]}
CACHE_CONTROL = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
FUNCTION = {"name": "read", "description": "Read a file.", "parameters": SCHEMA, "strict": True}
SAMPLING = {"stream": False, "temperature": 0.5, "top_p": 0.9}


def build_text_part(text, part_type="text", **fields):
    return {"type": part_type, "text": text, **fields}


CHAT_BODY = {
    "messages": [
        {"role": "system", "content": [build_text_part("Be brief.", **CACHE_CONTROL)]},
        {"role": "user", "name": "ann", **UNKNOWN_FIELD}
        | {
            "content": [
                build_text_part("Look.", **UNKNOWN_FIELD),
                {"type": "image_url", "image_url": {"url": PNG_URL, "detail": "low"}},
            ]
        },
        {"role": "assistant", "content": "Looking.", **UNKNOWN_FIELD}
        | {
            "tool_calls": [
                {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}, **UNKNOWN_FIELD}
            ]
        },
        {"role": "tool", "tool_call_id": "c", "content": "done", **UNKNOWN_FIELD},
    ],
    "tools": [{"type": "function", "function": FUNCTION, **UNKNOWN_FIELD}],
    "tool_choice": "auto",
    "stop": ["END"],
    "seed": 1,
    "user": "ann",
    **SAMPLING,
    **UNKNOWN_FIELD,
}
MESSAGES_BODY = {
    "system": [build_text_part("x-anthropic-billing-header: cch=1;"), build_text_part("Be brief.", **CACHE_CONTROL)],
    "messages": [
        {
            "role": "user",
            "content": [
                build_text_part("Look.", **UNKNOWN_FIELD),
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": PNG},
                    **UNKNOWN_FIELD,
                },
                {
                    "type": "document",
                    "source": {"type": "text", "media_type": "text/plain", "data": "a"},
                    **UNKNOWN_FIELD,
                },
            ],
        },
        {"role": "system", "content": "A note.", **UNKNOWN_FIELD},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "secret"},
                {"type": "novelty"},
                {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
                build_tool_use("a") | UNKNOWN_FIELD,
                build_text_part("And.", **UNKNOWN_FIELD),
                build_tool_use("b"),
            ],
        },
        {
            "role": "user",
            "content": [
                build_tool_result("a", is_error=True, **UNKNOWN_FIELD),
                build_tool_result("b", [build_text_part("done", **CACHE_CONTROL)]),
                build_text_part("Go."),
            ],
        },
    ],
    "tools": [
        {
            "name": "read",
            "description": "Read a file.",
            "input_schema": SCHEMA,
            "strict": True,
            **CACHE_CONTROL,
            **UNKNOWN_FIELD,
        },
        {"type": "web_search_20250305", "name": "web_search", **UNKNOWN_FIELD},
    ],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "max_tokens": 4000,
    "stop_sequences": ["END"],
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "max", **UNKNOWN_FIELD},
    "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    "metadata": {"user_id": '{"device_id": "d", "session_id": "s"}'},
    **SAMPLING,
    **UNKNOWN_FIELD,
}
RESPONSES_BODY = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "developer", "content": [build_text_part("A rule.", "input_text")]},
        {"type": "message", "role": "user", **UNKNOWN_FIELD}
        | {
            "content": [
                build_text_part("Look.", "input_text", **UNKNOWN_FIELD),
                {"type": "input_image", "image_url": PNG_URL, "detail": "low"},
            ]
        },
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [build_text_part("Hm.", "summary_text")],
            "encrypted_content": "secret",
        },
        {"type": "novelty"},
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [build_text_part("Looking.", "output_text")],
        },
        {
            "type": "function_call",
            "call_id": "a",
            "namespace": "files",
            "name": "read",
            "arguments": "{}",
            **UNKNOWN_FIELD,
        },
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "a", "output": "done", **UNKNOWN_FIELD},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
    ],
    "tools": [
        {"type": "function", **FUNCTION, **UNKNOWN_FIELD},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: a"}},
        {"type": "namespace", "name": "files", "description": "Files.", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "web_search", **UNKNOWN_FIELD},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "max_output_tokens": 4000,
    "reasoning": {"effort": "high", "summary": "detailed"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "safety_identifier": "ann",
    **SAMPLING,
    **UNKNOWN_FIELD,
}
BODIES = {"chat": CHAT_BODY, "messages": MESSAGES_BODY, "responses": RESPONSES_BODY}
