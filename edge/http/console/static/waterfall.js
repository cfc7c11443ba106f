// A request's stages and calls on one time axis.

import { renderDecision } from "./decisions.js";
import { h } from "./dom.js";
import { formatCount, formatDuration, formatJson, formatUsd } from "./format.js";
import { createBadge, createDefinitionList, createDisclosure, createNotice, createTextBlock } from "./widgets.js";

const MIN_VISIBLE_QUEUE_TIME_MS = 100;

export const renderToolCalls = (calls = []) => calls.map((call) => h("pre", `${call.name}(${call.arguments})`));

/** Clock reads are recorded only for replay, so they are hidden. */
const isVisibleCall = ({ kind, name }) => !(kind === "memory" && name === "clock");

function renderCallDetails({ name, reply, usage, cost, first_token_ms, value, error, kind }) {
  const isModelCall = kind === "model";
  return [
    createDefinitionList({
      "Asked for": name,
      "Answered by": reply?.model !== name && reply?.model,
      "Failed over": reply?.attempts.length > 0 && reply.attempts.map((attempt) => h("p", `${attempt.model}: ${attempt.reason}`)),
      "First token": first_token_ms != null && formatDuration(first_token_ms),
      Tokens: isModelCall && `${formatCount(usage.input_tokens)} in, ${formatCount(usage.output_tokens)} out`,
      Cost: isModelCall && formatUsd(cost),
    }),
    error && createNotice(error.message),
    reply?.reasoning && createDisclosure("Reasoning", createTextBlock(reply.reasoning)),
    reply?.text && h("pre", reply.text),
    renderToolCalls(reply?.tool_calls),
    value != null && h("pre", typeof value === "string" ? value : formatJson(value)),
  ];
}

/** `expandedTypes` lists the decision types that are initially expanded. */
export function renderWaterfall({ trace, summary }, { expandedTypes = [] } = {}) {
  const toPercentage = (ms) => `${Math.min(100, Math.max(0, (100 * ms) / (summary.duration_ms || 1)))}%`;

  function renderSpan(kind, label, { started_at, duration_ms, first_token_ms }, details, open) {
    const offsetMs = (started_at - summary.received_at) * 1000;
    const renderBar = (tag, skippedMs) => h(tag, { style: { left: toPercentage(offsetMs + skippedMs), width: toPercentage(duration_ms - skippedMs) } });
    const track = h("span.track", renderBar("i", 0), first_token_ms != null && renderBar("i.writing", first_token_ms));
    const summaryRow = h(`summary.span.${kind}`, h("span", label), track, h("small.number", formatDuration(duration_ms)));
    return h("details", { open }, summaryRow, h(".stack.tight", details));
  }

  function renderCallSpan(call) {
    const failedOver = call.reply?.attempts.length > 0 && createBadge("failed over", "warn");
    const label = [call.purpose, " ", call.error ? createBadge("failed", "bad") : failedOver, " ", h("small", call.reply?.model ?? call.name)];
    return renderSpan(call.error ? "call.failed" : "call", label, call, renderCallDetails(call));
  }

  function renderStepSpans(step, index) {
    const previousStep = trace[index - 1];
    const queueTimeMs = step.started_at * 1000 - (previousStep ? previousStep.started_at * 1000 + previousStep.duration_ms : summary.received_at * 1000);
    const { summaryText, details } = renderDecision(step.decision);
    const label = [h("strong", step.stage), " ", h("small", summaryText)];
    const open = expandedTypes.includes(step.decision?.type);
    const queueTimeText = (!open || queueTimeMs >= MIN_VISIBLE_QUEUE_TIME_MS) && `Waited ${formatDuration(Math.max(0, queueTimeMs))} for its turn, and published to ${step.next}.`;
    const calls = step.calls.filter(isVisibleCall).toSorted((left, right) => left.started_at - right.started_at);
    return h("", { "data-stage": step.stage }, renderSpan("stage", label, step, [details, queueTimeText && h("small", queueTimeText)], open), calls.map(renderCallSpan));
  }

  return h(".waterfall", trace.map(renderStepSpans));
}
