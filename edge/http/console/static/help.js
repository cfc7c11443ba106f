// How to connect a client to this gateway.

import { h } from "./dom.js";
import { createCard, createCopyButton, createDefinitionList, createHeading } from "./widgets.js";

function buildSnippets(url) {
  return {
    curl: String.raw`curl ${url}/v1/chat/completions \
  -H "Authorization: Bearer $MOEBUS_KEY" \
  -H "Content-Type: application/json" \
  -d '{"model": "auto", "messages":
    [{"role": "user", "content": "Hello"}]}'`,
    "Claude Code": `export ANTHROPIC_BASE_URL=${url}
export ANTHROPIC_AUTH_TOKEN=$MOEBUS_KEY
claude`,
    "Python, with the OpenAI SDK": `import os
from openai import OpenAI

client = OpenAI(
    base_url="${url}/v1",
    api_key=os.environ["MOEBUS_KEY"],
)
reply = client.chat.completions.create(
    model="auto",
    messages=[{"role": "user", "content": "Hello"}],
)
print(reply.choices[0].message.content)`,
    "Python, with the Anthropic SDK": `import os
from anthropic import Anthropic

client = Anthropic(
    base_url="${url}",
    api_key=os.environ["MOEBUS_KEY"],
)
reply = client.messages.create(
    model="auto", max_tokens=1024,
    messages=[{"role": "user", "content": "Hello"}],
)
print(reply.content[-1].text)`,
    "Codex, in ~/.codex/config.toml": `model = "auto"
model_provider = "moebus"

[model_providers.moebus]
name = "moebus"
base_url = "${url}/v1"
env_key = "MOEBUS_KEY"
wire_api = "responses"`,
    "OpenCode, in opencode.json": `{"provider": {"moebus": {
  "npm": "@ai-sdk/openai-compatible",
  "options": {
    "baseURL": "${url}/v1",
    "apiKey": "{env:MOEBUS_KEY}"
  },
  "models": {"auto": {}}
}}}`,
  };
}

export function renderPage({ principal }) {
  const url = new URL(".", location).href.slice(0, -1);
  const key = principal && !principal.has_keys ? "Any text, since this gateway has no keys yet." : "Your own, from the operator.";
  const basics = createDefinitionList({
    "OpenAI URL": [h("code", `${url}/v1`), h("span.soft", " for Open WebUI, Aider, Continue and the like")],
    "Anthropic URL": h("code", url),
    Key: [key, " The examples read it from ", h("code", "MOEBUS_KEY"), "."],
    Model: [h("code", "auto"), " for the default team, a template or a profile by name, or ", h("code", "model@endpoint"), " for one model"],
  });
  return [
    createHeading("Connect", "moebus speaks the OpenAI and Anthropic APIs.", h("a.button", { href: "openapi.json" }, "OpenAPI document")),
    createCard(null, basics),
    h(".columns", Object.entries(buildSnippets(url)).map(([title, text]) => createCard([title, createCopyButton(text)], h("pre.snippet", text)))),
  ];
}
