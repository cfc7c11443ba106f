// Send chat requests, and show the streamed response beside its trace.

import { callApi, encodePath, getJson, listModelNames, readEvents } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory, createSelect } from "./fields.js";
import { formatCost, formatCount, formatDuration } from "./format.js";
import { getRequestUrl, renderOutcomeBadge } from "./request.js";
import { renderWaterfall } from "./waterfall.js";
import { createButton, createCard, createEmptyState, createHeading, createNotice } from "./widgets.js";

const TRACE_MAX_ATTEMPTS = 8; // a request is indexed shortly after its response ends

async function fetchCompletedRequest(id) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await getJson(encodePath`v1/requests/${id}`);
    } catch (error) {
      if (attempt === TRACE_MAX_ATTEMPTS) throw error;
      await new Promise((resolve) => setTimeout(resolve, 200 * attempt));
    }
  }
}

function renderTrace(completedRequest) {
  const { summary } = completedRequest;
  const totals = `${formatDuration(summary.duration_ms)} · ${formatCount(summary.input_tokens + summary.output_tokens)} tokens · ${formatCost(summary)}`;
  const link = h("a", { href: getRequestUrl(completedRequest) }, "Open the request");
  return [h(".row.apart", h(".row", renderOutcomeBadge(summary), h("small", totals)), link), renderWaterfall(completedRequest)];
}

async function readDeltas(response, onDelta) {
  for await (const data of readEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    onDelta(chunk.choices[0]?.delta ?? {});
  }
  throw new Error("The connection closed before the answer was complete.");
}

export async function renderPage({ query }) {
  const names = await listModelNames();
  const settings = { model: names.includes(query.model) ? query.model : names[0], cache: true };
  const turns = h(".stack.tight.turns", { role: "log", "aria-label": "Conversation" });
  const steps = h(".stack.tight");
  const input = h("textarea", { rows: 3, "aria-label": "Message", placeholder: "Enter sends, Shift+Enter adds a line", "data-focus": true });
  const submit = h("button.primary", "Send");
  let messages = [];
  let abortController = null;

  function resetConversation() {
    abortController?.abort();
    messages = [];
    setChildren(turns, createEmptyState("Ask the team", "Requests from here are logged and charged like any other."));
    setChildren(steps, createEmptyState("No steps yet", "The plan and each expert's work appear here."));
  }

  async function sendMessage(content, signal) {
    const [answer, progress, trace] = [h(".turn.assistant", { dir: "auto" }), h(".prose.soft"), h(".stack.tight")];
    const conversation = messages;
    const body = { model: settings.model, messages: [...conversation, { role: "user", content }], stream: true };
    let id;
    turns.querySelector(".empty")?.remove();
    turns.append(h(".turn.user", { dir: "auto" }, content), answer);
    turns.scrollTop = turns.scrollHeight;
    setChildren(steps, progress, trace);
    try {
      const headers = settings.cache ? {} : { "cache-control": "no-cache" };
      const response = await callApi("POST", "v1/chat/completions", { body, signal, headers });
      id = response.headers.get("x-request-id");
      await readDeltas(response, (delta) => {
        const isScrolledToEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
        if (delta.content) answer.append(delta.content);
        if (delta.reasoning_content) progress.append(delta.reasoning_content);
        if (isScrolledToEnd) turns.scrollTop = turns.scrollHeight;
      });
      conversation.push(body.messages.at(-1), { role: "assistant", content: answer.textContent });
    } catch (error) {
      answer.after(signal.aborted ? createNotice("Stopped.", "plain") : createNotice(error.message));
      if (!answer.textContent) answer.remove();
      if (!signal.aborted) input.value ||= content;
    }
    if (id) fetchCompletedRequest(id).then(renderTrace, (error) => createNotice(error.message, "warn")).then((parts) => setChildren(trace, parts));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (abortController) return abortController.abort();
    const content = input.value.trim();
    if (!content) return;
    [abortController, input.value, submit.textContent] = [new AbortController(), "", "Stop"];
    await sendMessage(content, abortController.signal);
    [abortController, submit.textContent] = [null, "Send"];
  }

  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !abortController) onsubmit(event);
  });
  addEventListener("hashchange", () => abortController?.abort(), { once: true });
  resetConversation();
  const model = createSelect("Model", names, settings.model, (name) => (settings.model = name));
  const controls = h(".row.apart", h(".row", model, createFieldFactory(settings).checkbox("cache", "Use the cache")), submit);
  return [
    createHeading("Playground", "Try a template, a profile or a single model.", createButton("New conversation", resetConversation)),
    h(".columns", createCard("Conversation", turns, h("form.stack.tight", { onsubmit }, input, controls)), createCard("Steps", steps)),
  ];
}
