"""The mock server's encoder for each dialect. It shares no code with moebus, so it can expose defects in moebus."""

import orjson

SIGNATURE = "c2lnbmVkIGJ5IHRoZSBzY3JpcHQ="


def encode_event(payload):
    return b"data: %b\n\n" % orjson.dumps(payload)


def encode_named_event(kind, **fields):
    return b"event: %b\n%b" % (kind.encode(), encode_event({"type": kind, **fields}))


def encode_arguments(arguments):
    """Return a string unchanged, so that a script can send malformed arguments."""
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


class MockChatDialect:
    def build_body(self, reply, request):
        message = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [
                self._build_call(n, name, encode_arguments(a)) for n, (name, a) in enumerate(reply.calls)
            ]
        choice = {"index": 0, "message": message, "finish_reason": self._get_finish_reason(reply)}
        return self._build_envelope("chat.completion", request, [choice]) | self._build_usage(reply)

    def build_chunks(self, reply, request):
        def encode_chunk(delta, finish=None):
            return encode_event(
                self._build_envelope(
                    "chat.completion.chunk", request, [{"index": 0, "delta": delta, "finish_reason": finish}]
                )
            )

        for reasoning_chunk in reply.reasoning_chunks:
            yield encode_chunk({"reasoning_content": reasoning_chunk})
        for word in reply.text_chunks:
            yield encode_chunk({"content": word})
        for index, (name, arguments) in enumerate(reply.calls):
            first, *others = reply.split_arguments(encode_arguments(arguments))
            yield encode_chunk({"tool_calls": [{"index": index, **self._build_call(index, name, first)}]})
            for fragment in others:
                yield encode_chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
        usage = encode_event(self._build_envelope("chat.completion.chunk", request, []) | self._build_usage(reply))
        include_usage = (request.body.get("stream_options") or {}).get("include_usage")
        yield encode_chunk({}, self._get_finish_reason(reply)) + (usage if include_usage else b"") + b"data: [DONE]\n\n"

    def build_error(self, reply):
        return {"error": {"message": reply.text, "type": "error"}}

    def _build_envelope(self, kind, request, choices):
        return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": request.model, "choices": choices}

    def _build_call(self, index, name, arguments):
        return {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}

    def _get_finish_reason(self, reply):
        return "tool_calls" if reply.calls and reply.finish == "stop" else reply.finish

    def _build_usage(self, reply):
        return {
            "usage": {
                "prompt_tokens": reply.usage[0],
                "completion_tokens": reply.usage[1],
                "total_tokens": sum(reply.usage),
            }
        }


class MockOllamaDialect:
    def build_body(self, reply, request):
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in reply.calls]
        return self._build_line(
            request, content=reply.text, thinking=reply.reasoning, tool_calls=calls
        ) | self._build_final_fields(reply)

    def build_chunks(self, reply, request):
        lines = [self._build_line(request, thinking=reasoning_chunk) for reasoning_chunk in reply.reasoning_chunks]
        lines += [self._build_line(request, content=word) for word in reply.text_chunks]
        lines += [
            self._build_line(request, tool_calls=[{"function": {"name": n, "arguments": a}}]) for n, a in reply.calls
        ]
        return [
            orjson.dumps(line) + b"\n" for line in [*lines, self._build_line(request) | self._build_final_fields(reply)]
        ]

    def build_error(self, reply):
        return {"error": reply.text}

    def _build_line(self, request, **message):
        return {"model": request.model, "message": {"role": "assistant", "content": "", **message}, "done": False}

    def _build_final_fields(self, reply):
        return {
            "done": True,
            "done_reason": reply.finish,
            "prompt_eval_count": reply.usage[0],
            "eval_count": reply.usage[1],
        }


class MockMessagesDialect:
    def build_body(self, reply, request):
        blocks = [
            b | {"input": {}} if isinstance(b.get("input"), str) else b for b in self._build_blocks(reply, request)
        ]
        return self._build_message(reply, request) | {"content": blocks, **self._build_final_fields(reply)}

    def build_chunks(self, reply, request):
        """Each chunk ends with a content delta, as in the other dialects."""
        pending = encode_named_event("message_start", message=self._build_message(reply, request)) + encode_named_event(
            "ping"
        )
        for index, block in enumerate(self._build_blocks(reply, request)):
            if block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                fragments = [
                    ("thinking_delta", "thinking", reasoning_chunk) for reasoning_chunk in reply.reasoning_chunks
                ]
                fragments.append(("signature_delta", "signature", SIGNATURE))
            elif block["type"] == "text":
                empty, fragments = {"text": ""}, [("text_delta", "text", word) for word in reply.text_chunks]
            else:
                text = encode_arguments(block["input"])
                empty, fragments = (
                    {"input": {}},
                    [("input_json_delta", "partial_json", t) for t in reply.split_arguments(text)],
                )
            pending += encode_named_event("content_block_start", index=index, content_block=block | empty)
            for kind, field, fragment in fragments:
                yield pending + encode_named_event(
                    "content_block_delta", index=index, delta={"type": kind, field: fragment}
                )
                pending = b""
            pending = encode_named_event("content_block_stop", index=index)
        end = self._build_final_fields(reply)
        yield (
            pending
            + encode_named_event("message_delta", usage={"output_tokens": end.pop("usage")["output_tokens"]}, delta=end)
            + encode_named_event("message_stop")
        )

    def build_error(self, reply):
        kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(reply.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": reply.text}}

    def _build_message(self, reply, request):
        usage = {"input_tokens": reply.usage[0], "output_tokens": 1}
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [],
            "usage": usage,
        }

    def _build_blocks(self, reply, request):
        blocks = [{"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}] if reply.reasoning else []
        blocks += [{"type": "text", "text": reply.text}] if reply.text else []
        ids = (f"toolu_01{request.id}{index}" for index in range(len(reply.calls)))
        return blocks + [{"type": "tool_use", "id": next(ids), "name": name, "input": a} for name, a in reply.calls]

    def _build_final_fields(self, reply):
        reasons = {"length": "max_tokens", "content_filter": "refusal"}
        reason = reasons.get(reply.finish, "tool_use" if reply.calls else "end_turn")
        usage = {"input_tokens": reply.usage[0], "output_tokens": reply.usage[1]}
        return {"stop_reason": reason, "stop_sequence": None, "usage": usage}


class MockResponsesDialect:
    def build_body(self, reply, request):
        reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.finish)
        return self._build_response(request) | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": self._build_items(reply, request),
            "usage": {
                "input_tokens": reply.usage[0],
                "output_tokens": reply.usage[1],
                "total_tokens": sum(reply.usage),
            },
        }

    def build_chunks(self, reply, request):
        pending = encode_named_event("response.created", response=self._build_response(request))
        for index, item in enumerate(self._build_items(reply, request)):
            item_ids = {"item_id": item["id"], "output_index": index}
            if item["type"] == "reasoning":
                empty, kind, fragments = (
                    {"summary": [], "encrypted_content": None},
                    "reasoning_summary_text",
                    reply.reasoning_chunks,
                )
            elif item["type"] == "message":
                empty, kind, fragments = {"content": []}, "output_text", reply.text_chunks
            else:
                text = item["arguments"]
                empty, kind, fragments = {"arguments": ""}, "function_call_arguments", reply.split_arguments(text)
            pending += encode_named_event("response.output_item.added", output_index=index, item=item | empty)
            for fragment in fragments:
                yield pending + encode_named_event(f"response.{kind}.delta", **item_ids, delta=fragment)
                pending = b""
            pending = encode_named_event("response.output_item.done", output_index=index, item=item)
        final = self.build_body(reply, request)
        yield pending + encode_named_event(f"response.{final['status']}", response=final)

    def build_error(self, reply):
        return MockChatDialect().build_error(reply)

    def _build_response(self, request):
        return {
            "id": "resp_1",
            "object": "response",
            "model": request.model,
            "status": "in_progress",
            "output": [],
            "error": None,
        }

    def _build_items(self, reply, request):
        items = []
        if reply.reasoning:
            summary = [{"type": "summary_text", "text": reply.reasoning}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE})
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            items.append({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
        for index, (name, arguments) in enumerate(reply.calls):
            ids = {"id": f"fc_{index}", "call_id": f"call_01{request.id}{index}"}
            items.append({"type": "function_call", **ids, "name": name, "arguments": encode_arguments(arguments)})
        if items and reply.finish == "length":
            items[-1]["status"] = "incomplete"
        return items


# Keyed by path suffix.
DIALECTS = {
    "/chat/completions": MockChatDialect(),
    "/api/chat": MockOllamaDialect(),
    "/messages": MockMessagesDialect(),
    "/responses": MockResponsesDialect(),
}
