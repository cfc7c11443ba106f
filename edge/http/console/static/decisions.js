// The summary and the details of each stage's decision.

import { h } from "./dom.js";
import { formatJson, formatLabel, formatPercent, formatPlural, formatUsd } from "./format.js";
import { createBadge, createDefinitionList, createDisclosure, createNotice, createTextBlock } from "./widgets.js";

const CONFIDENCE_TONES = { high: "good", medium: "warn", low: "bad" };

/** Render a decision's remaining fields, so that the whole trace is visible. */
function renderOtherFields(fields) {
  const nonEmptyFields = Object.entries(fields).filter(([, value]) => value && value.length !== 0);
  const renderValue = (value) => (value === true ? "yes" : typeof value === "object" ? h("pre", formatJson(value)) : String(value));
  return nonEmptyFields.length > 0 && createDefinitionList(Object.fromEntries(nonEmptyFields.map(([name, value]) => [formatLabel(name), renderValue(value)])));
}

const renderTask = ({ id, category, task, depends_on, tool, arguments: toolArguments }) =>
  h(
    "p.inset",
    h("strong", `${id} · ${category} `),
    tool ? h("code", `${tool}(${JSON.stringify(toolArguments)})`) : task || h("span.soft", "The request as it stands"),
    depends_on.length > 0 && h("small", ` after ${depends_on.join(", ")}`),
  );

const renderSource = ({ number, title, url, text }) =>
  h(".inset", `[${number}] `, /^https?:\/\//i.test(url) ? h("a", { href: url, rel: "noreferrer" }, title || url) : title, createTextBlock(text));

const renderConfidence = (confidence) => confidence && createBadge(`${confidence} confidence`, CONFIDENCE_TONES[confidence]);

const renderResult = ({ task, text, model, finish, confidence, escalated, doubt: escalationReason, error, drafts, tools, saved, ...otherFields }) =>
  h(
    ".inset",
    h(
      ".row",
      h("strong", `${task.id} · ${task.category}`),
      h("small", model),
      escalated ? createBadge(["escalated", escalationReason && `: ${escalationReason.replaceAll("_", " ")}`], "accent") : renderConfidence(confidence),
      finish === "length" && createBadge("cut at the token limit", "warn"),
    ),
    error ? createNotice(error.message) : createTextBlock(text),
    drafts.map((draft) => createDisclosure([`Set aside: ${draft.model} `, renderConfidence(draft.confidence)], createTextBlock(draft.text))),
    tools.map((toolCall) => createDisclosure([`Used ${toolCall.name} `, toolCall.failed && createBadge("failed", "bad")], h("pre", toolCall.arguments), h("pre", toolCall.result))),
    renderOtherFields({ ...otherFields, saved: saved > 0 && formatUsd(saved) }),
  );

const DECISION_RENDERERS = {
  classification: ({ tier, complexity, ...otherFields }) => [`${tier}, ${complexity}`, renderOtherFields(otherFields)],
  plan: ({ tasks, chosen_by, knowledge, sources, probability, ...otherFields }) => [
    `${formatPlural(tasks.length, "task")}, by ${chosen_by}`,
    [
      tasks.map(renderTask),
      knowledge && createDisclosure("Context from the knowledge graph", createTextBlock(knowledge)),
      sources.length > 0 && createDisclosure(`Context from the web: ${formatPlural(sources.length, "source")}`, sources.map(renderSource)),
      renderOtherFields({ ...otherFields, "classifier's certainty": probability && formatPercent(probability) }),
    ],
  ],
  results: ({ results, final, ...otherFields }) => [formatPlural(results.length, "result"), [results.map(renderResult), renderOtherFields(otherFields)]],
  gap: ({ missing, ...otherFields }) => ["asks for another round", [createTextBlock(missing), renderOtherFields(otherFields)]],
};

export function renderDecision(decision) {
  const { type, ...fields } = decision ?? {};
  const [summaryText, details] = DECISION_RENDERERS[type]?.(fields) ?? [type, renderOtherFields(fields)];
  return { summaryText, details };
}
