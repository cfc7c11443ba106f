from tests.support.pipeline_config import build_chat_body

CHAT_PATH = "/v1/chat/completions"


def build_tool(name, *required):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in required}, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def build_agent_request(model="general@lab", text="Fix the build.", **fields):
    return build_chat_body(text, model, tools=[build_tool("read", "path"), build_tool("bash", "command")]) | fields
