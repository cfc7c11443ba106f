// The details of one request: its messages, its response and its trace.

import { appendQuery, downloadFile, encodePath, getJson, sendJson } from "./api.js";
import { h } from "./dom.js";
import { formatCost, formatCount, formatDuration, formatLabel, formatPlural, formatTimestamp, formatUsd } from "./format.js";
import { renderToolCalls, renderWaterfall } from "./waterfall.js";
import { createBadge, createButton, createCard, createDisclosure, createHeading, createNotice, createStatCards, createTable, createTextBlock, openDialog, showToast } from "./widgets.js";

const BACKGROUND_COLUMNS = [
  ["Purpose", (call) => call.purpose, "main"],
  ["Model", (call) => call.reply?.model ?? call.name, "short"],
  ["Tokens", ({ usage }) => formatCount(usage.input_tokens + usage.output_tokens), "number.wide-only"],
  ["Cost", (call) => formatUsd(call.cost), "number"],
];

export const getRequestUrl = ({ id, owner }) => appendQuery(encodePath`#/requests/${id}`, { owner });

export function renderOutcomeBadge({ error, path }) {
  if (error) return createBadge(error.replaceAll("_", " "), error === "cancelled" ? "plain" : "bad");
  return path === "pipeline" ? createBadge("answered", "good") : createBadge(path, "accent");
}

const renderMessage = (message) => [
  message.parts.map((part) => (part.type === "text" ? createTextBlock(part.text) : h("p", createBadge(part.type === "image" ? "image" : "attachment")))),
  renderToolCalls(message.tool_calls),
];

function renderQuestion({ chat: { messages }, remember }) {
  if (!remember) return h("p.soft", "This request was ", h("code", "no-store"), ", so none of its text was kept.");
  const earlier = messages.slice(0, -1).map((message) => h(".inset", h("small", formatLabel(message.role)), renderMessage(message)));
  if (!messages.length) return h("p.soft", "The direct path logs no text unless ", h("code", "log_bodies"), " is on.");
  return [earlier.length > 0 && createDisclosure(formatPlural(earlier.length, "earlier message"), earlier), renderMessage(messages.at(-1))];
}

export async function renderRequest(id, owner) {
  const path = appendQuery(encodePath`v1/requests/${id}`, { owner });
  const completedRequest = await getJson(path);
  const { summary, usage } = completedRequest;
  const answer = [completedRequest.error && createNotice(completedRequest.error.message), completedRequest.answer && createTextBlock(completedRequest.answer), renderToolCalls(completedRequest.tool_calls)];
  const badges = [completedRequest.partial && createBadge("partial", "warn"), completedRequest.finish === "length" && createBadge("cut at the token limit", "warn")];
  const canReject = !completedRequest.error && summary.path !== "direct";
  const sendNegativeFeedback = () => sendJson("POST", appendQuery("v1/feedback", { owner: completedRequest.owner }), { request_id: completedRequest.id, rating: "bad" });
  const warning = "It leaves the cache, and the facts that were learned from it are deleted.";
  const confirmRejection = () => openDialog("Mark this answer as bad?", h("p", warning), "Mark as bad", () => sendNegativeFeedback().then(() => showToast("Marked as bad.")));
  const modelLabel = summary.template && summary.template !== summary.model ? `${summary.model} (${summary.template})` : summary.model;
  return [
    createHeading(
      "Request",
      [`${formatTimestamp(summary.received_at)} · ${completedRequest.owner} asked ${modelLabel} · `, h("code", completedRequest.id)],
      canReject && createButton("Mark as bad", confirmRejection),
      createButton("Download JSON", () => downloadFile(path, "request.json")),
    ),
    createStatCards(
      ["Took", formatDuration(summary.duration_ms), formatPlural(completedRequest.trace.length, "step")],
      ["Model calls", formatCount(summary.calls), formatPlural(summary.models.split(" ").filter(Boolean).length, "model")],
      ["Tokens", formatCount(usage.input_tokens + usage.output_tokens), `${formatCount(usage.input_tokens)} in, ${formatCount(usage.output_tokens)} out`],
      ["Cost", formatCost(summary), summary.unpriced_models && `a price is unknown: ${summary.unpriced_models}`],
    ),
    h(
      ".columns",
      createCard("Question", renderQuestion(completedRequest.request)),
      createCard(["Answer", badges, renderOutcomeBadge(summary)], answer.flat().some(Boolean) ? answer : h("p.soft", "No text.")),
    ),
    createCard(["Waterfall", h("small", "Open a row for its details")], renderWaterfall(completedRequest, { expandedTypes: ["plan", "results", "gap"] })),
    completedRequest.background_calls.length > 0 && createCard(["Background calls", h("small", "Included in the totals")], createTable(BACKGROUND_COLUMNS, completedRequest.background_calls)),
  ];
}
