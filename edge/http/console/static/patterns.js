// Patterns that detect a premature stop: a model announces a tool call and does not make it.

import { encodePath, getJson, sendJson } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { renderUnreadableRows } from "./stored-rows.js";
import { createAsyncRegion, createBadge, createButton, createCard, createEmptyState, createHeading, createNotice, createTable, debounce, openDialog } from "./widgets.js";

const KINDS = [["literal", "Exact words"], ["regex", "Regular expression"]];
const REASONS = { empty: "the reply is empty", markup: "it holds a tool call written as text", announcement: "it announces a step" };

/** The source of a built-in pattern is too long to read in a list. */
const renderPatternName = ({ id, pattern, built_in }) => (built_in ? h("strong", id) : h("code", { title: pattern }, pattern));

/** An input for sample text, and its verdict. `getUnsavedPattern()` returns a pattern to test instead of the saved ones. */
function createPatternTester(text, getUnsavedPattern = () => ({})) {
  const sample = { text };
  const verdict = h("", { role: "status" });
  let latestSequenceNumber = 0;

  async function renderVerdict() {
    const { premature, reason, pattern_id } = await sendJson("POST", "v1/patterns/try", { ...sample, ...getUnsavedPattern() });
    if (!premature) return createNotice("Not caught: this ending would reach the client.", "plain");
    const matched = pattern_id && (await getJson("v1/patterns")).data.find((candidate) => candidate.id === pattern_id);
    return createNotice([`Caught: ${REASONS[reason] ?? reason}. `, matched && renderPatternName(matched)], "good");
  }

  const runTest = debounce(async () => {
    const sequenceNumber = ++latestSequenceNumber;
    const verdictNotice = sample.text && (await renderVerdict().catch((error) => createNotice(error.message)));
    if (sequenceNumber === latestSequenceNumber) setChildren(verdict, verdictNotice);
  });
  const sampleField = createFieldFactory(sample).textarea("text", "Sample text", { placeholder: "The end of a model's reply" });
  runTest();
  return { runTest, element: h(".stack.tight", sampleField, verdict) };
}

/** Edit a pattern beside a sample. `onSave` receives the pattern's fields. */
export function openPatternDialog(title, { pattern = "", kind = "literal", language, category }, onSave, sample = "") {
  const draft = { pattern, kind, language, category };
  const field = createFieldFactory(draft);
  const { runTest, element } = createPatternTester(sample, () => ({ pattern: draft.pattern, kind: draft.kind }));
  const fields = h(
    ".fields",
    field.textarea("pattern", "Pattern", { required: true, blank: "", rows: pattern.length > 120 ? 8 : 2 }),
    field.select("kind", "Kind", KINDS),
    field.text("language", "Language", { blank: "" }),
    field.text("category", "Category", { blank: "" }),
  );
  return openDialog(title, h(".stack", { oninput: runTest }, fields, element), "Save", () => onSave(draft));
}

export function renderPage() {
  const { runTest, element } = createPatternTester("");
  const handleChange = () => (runTest(), list.refresh());
  const updatePattern = (pattern, fields) => sendJson("PATCH", encodePath`v1/patterns/${pattern.id}`, fields);

  function renderActions(pattern) {
    const deletePattern = () => sendJson("DELETE", encodePath`v1/patterns/${pattern.id}`);
    const confirmDeletion = () => openDialog("Delete this pattern?", h("pre", pattern.pattern), "Delete", deletePattern);
    return h(
      ".row",
      !pattern.built_in && createButton("Delete", () => confirmDeletion().then(handleChange), "small.danger"),
      pattern.changed && createButton("Reset", () => deletePattern().then(handleChange), "small"),
      createButton("Edit", () => openPatternDialog("Edit pattern", pattern, (fields) => updatePattern(pattern, fields)).then(handleChange), "small"),
      createButton(pattern.enabled ? "Turn off" : "Turn on", () => updatePattern(pattern, { enabled: !pattern.enabled }).then(handleChange), "small"),
    );
  }

  const describePattern = ({ kind, language, category, built_in }) => [built_in && "built in", kind, language, category].filter(Boolean).join(" · ");
  const columns = [
    ["Pattern", (pattern) => [renderPatternName(pattern), h("small", describePattern(pattern))], "main"],
    ["State", (pattern) => (pattern.too_slow ? createBadge("too slow", "bad") : pattern.enabled ? createBadge("on", "good") : createBadge("off"))],
    ["", renderActions, "number"],
  ];
  const list = createAsyncRegion(async () => {
    const { data, unreadable } = await getJson("v1/patterns");
    const sortedPatterns = data.toSorted((left, right) => left.built_in - right.built_in);
    const unreadableRows = renderUnreadableRows(unreadable, (row) => encodePath`v1/patterns/${row.name}`, handleChange);
    return [unreadableRows, createCard(null, createTable(columns, sortedPatterns, createEmptyState("No patterns")))];
  });
  const createPattern = () => openPatternDialog("New pattern", {}, (fields) => sendJson("POST", "v1/patterns", fields)).then(handleChange);
  return [
    createHeading("Stop patterns", "When an agent's model ends its turn like this and calls no tool, it is asked again.", createButton("New pattern", createPattern, "primary")),
    createCard(null, h("", { oninput: runTest }, element)),
    list,
  ];
}
