import json

from tests.agents.support import CHAT_PATH, build_agent_request, build_tool
from tests.support import pipeline_config
from tests.support.pipeline_config import respond_in_sequence
from tests.support.scripted import MockResponse

KANBAN_TOOLS = ["kanban_show", "kanban_complete"]
TASK_PROMPT = "work kanban task t_42"


async def test_kanban_task_is_fetched_executed_and_completed(gateway, upstream, open_conversation):
    upstream.script, conversation = (
        pipeline_config.build_script(general="<think>Hm.</think>A poem."),
        open_conversation(gateway),
    )
    conversation.add_user_message(TASK_PROMPT)
    assert (await conversation.request_reply("team", KANBAN_TOOLS)).calls == [("kanban_show", {"id": "t_42"})]
    assert upstream.requests == []
    conversation.add_tool_results("Write a poem.")
    assert (await conversation.request_reply("team", KANBAN_TOOLS)).calls == [
        ("kanban_complete", {"result": "A poem."})
    ]
    conversation.add_tool_results("ok")
    reply = await conversation.request_reply("team", KANBAN_TOOLS)
    assert (reply.text, reply.finish) == ("Task t_42 is complete.", "stop")
    (request,) = upstream.requests
    assert (request.model, request.body["messages"][-1]["content"], request.body.get("tools")) == (
        ("general", "Write a poem.", None)
    )


def build_conversation(prompt, *steps, model="team", tools=None):
    request = build_agent_request(model, prompt, tools=tools or [build_tool(name) for name in KANBAN_TOOLS])
    for index, (name, result) in enumerate(steps):
        call = {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        request["messages"] += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    return request


async def test_non_kanban_conversation_routes_to_tool_model(gateway, upstream):
    show_step = ("kanban_show", "Write a poem.")
    for request in [
        build_conversation("What is on the board?"),
        build_conversation("What is on the board?", show_step),
        build_conversation("What is on the board?", show_step, show_step),
        build_conversation(f"What does '{TASK_PROMPT}' do?"),
        build_conversation("work kanban task ../../etc"),
        build_conversation(TASK_PROMPT, tools=[build_tool("kanban_show")]),
        build_conversation(TASK_PROMPT, model="judge@lab"),
        build_conversation(TASK_PROMPT, ("read", "A file.")),
        build_conversation(TASK_PROMPT, ("kanban_show", '{"error": "no such task"}')),
        build_conversation(TASK_PROMPT, show_step, ("kanban_complete", "Error: the task is locked")),
    ]:
        upstream.requests = []
        assert (await gateway.http.post(CHAT_PATH, json=request)).status_code == 200
        assert upstream.models_called == ["judge"], request["messages"]


async def test_truncated_result_does_not_complete_task(gateway, upstream):
    upstream.script = respond_in_sequence(MockResponse("Half a", finish="length"), "It is too long.")
    reply = await gateway.http.post(CHAT_PATH, json=build_conversation(TASK_PROMPT, ("kanban_show", "Write a poem.")))
    assert reply.json()["choices"][0]["message"]["content"] == "It is too long."


async def test_kanban_calls_use_argument_names_from_tool_schema(gateway):
    tools = [build_tool("kanban_show", "task_id"), build_tool("kanban_complete", "task_id", "summary")]
    for steps, arguments in [
        ((), {"task_id": "t_42"}),
        ([("kanban_show", "Name a capital.")], {"task_id": "t_42", "summary": pipeline_config.REPLIES["general"]}),
    ]:
        reply = await gateway.http.post(CHAT_PATH, json=build_conversation(TASK_PROMPT, *steps, tools=tools))
        (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == arguments
