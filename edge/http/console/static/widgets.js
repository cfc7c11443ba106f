// UI components shared by the pages.

import { h, setChildren } from "./dom.js";
import { MISSING_VALUE } from "./format.js";

const TOAST_DURATION_MS = 5000;
const POLL_INTERVAL_MS = 3000;

export const createBadge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const createNotice = (text, tone = "bad") => h(`p.notice.${tone}`, { role: tone === "bad" && "alert" }, text);
export const createTextBlock = (text) => h(".prose", { dir: "auto" }, text);
export const createEmptyState = (title, ...hint) => h(".empty", h("strong", title), h("p", hint));
export const createDisclosure = (title, ...content) => h("details.fold", h("summary", title), h(".stack.tight", content));

export const createHeading = (title, description, ...controls) =>
  h(".row.apart", h("", h("h1", title), h("p.soft", description)), h(".row", controls));

/** `title` is a string, or an array of a string and the elements to right-align beside it. */
export function createCard(title, ...content) {
  const [text, ...trailingContent] = [title].flat();
  return h("section.card", text && h(".row.apart", h("h2", text), h(".row", trailingContent)), content);
}

/** Each of `items` is [label, value, note]. */
export const createStatCards = (...items) =>
  h(".figures", items.map(([label, value, note]) => h(".card", h("small", label), h("strong", value), h("small", note))));

/** `pairs` maps labels to values. Entries with no value are omitted. */
export function createDefinitionList(pairs) {
  const nonEmptyEntries = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h("dl.facts", nonEmptyEntries.map(([label, value]) => [h("dt", label), h("dd", value)]));
}

/** Each column is [title, renderCell, classes]. Returns `emptyState` if `rows` is empty. */
export function createTable(columns, rows, emptyState) {
  if (!rows.length) return emptyState;
  const visibleColumns = columns.filter(Boolean);
  const head = visibleColumns.map(([title, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, title || h("span.unseen", "Actions")));
  const renderRow = (row) => h("tr", visibleColumns.map(([, renderCell, kind = ""]) => h(`td.${kind}`, [renderCell(row) ?? MISSING_VALUE])));
  return h(".scroll", h("table", h("thead", h("tr", head)), h("tbody", rows.map(renderRow))));
}

export const createMeter = (used, limit, label) =>
  h("meter", { value: used, max: limit, high: limit * 0.8, optimum: 0, "aria-label": label });

export function showToast(text, tone = "good") {
  const element = createNotice(text, tone);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_DURATION_MS);
}

/** Ignores clicks while `action` runs, and shows its error as a toast. */
export function createButton(label, action, kind = "") {
  const element = h(`button.${kind}`, { type: "button" }, label);
  element.addEventListener("click", async () => {
    if (element.ariaDisabled) return;
    element.ariaDisabled = "true"; // `disabled` would drop the keyboard's focus
    try {
      await action();
    } catch (error) {
      showToast(error.message, "bad");
    }
    element.ariaDisabled = null;
  });
  return element;
}

export function createCopyButton(text) {
  const copyText = () => navigator.clipboard.writeText(text).then(() => showToast("Copied."));
  return navigator.clipboard && createButton("Copy", copyText, "small"); // browsers offer it on HTTPS and loopback only
}

/** Show `error` in `errorElement`, and mark the control that `error.param` names. With no error, clear both. */
export function showFormError(form, errorElement, error) {
  setChildren(errorElement, error?.message);
  for (const control of form.querySelectorAll("[name]")) {
    const isInvalid = error?.param === control.name || error?.param?.startsWith(`${control.name}.`);
    control.ariaInvalid = isInvalid ? "true" : null;
  }
}

/** A form in a modal dialog, which stays open while `submit` fails. Resolves once it has closed. */
export function openDialog(title, content, label, submit) {
  const errorNotice = createNotice("");
  const confirmButton = h("button.primary", label);
  const cancelButton = submit && createButton("Cancel", () => element.close());
  const form = h("form.stack", { onsubmit }, h("h2", title), content, errorNotice, h("footer.row", cancelButton, confirmButton));
  const element = h("dialog", { "aria-label": title }, form);

  async function onsubmit(event) {
    event.preventDefault();
    confirmButton.disabled = true;
    try {
      await submit?.();
      element.close();
    } catch (error) {
      showFormError(form, errorNotice, error);
    }
    confirmButton.disabled = false;
  }

  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => element.addEventListener("close", () => resolve(element.remove())));
}

/** An element filled by the async `render`. Its `refresh` method renders again, and discards superseded results. */
export function createAsyncRegion(render) {
  const errorNotice = createNotice("");
  const content = h(".stack", h(".empty", "Loading…"));
  const element = h(".stack", errorNotice, content);
  let latestSequenceNumber = 0;
  let renderedSnapshot = null;
  element.refresh = async () => {
    const sequenceNumber = ++latestSequenceNumber;
    const [rendered, error] = await render().then((parts) => [parts], (failure) => [null, failure]);
    if (sequenceNumber !== latestSequenceNumber) return;
    setChildren(errorNotice, error?.message);
    const next = h(".stack", [rendered]);
    if (renderedSnapshot && (error || next.isEqualNode(renderedSnapshot))) return;
    renderedSnapshot = next.cloneNode(true); // as rendered, before the user expands anything
    replaceContent(content, next);
  };
  element.refresh();
  return element;
}

/** Preserves the keyboard focus and each table's scroll offset. */
function replaceContent(content, next) {
  const listControls = () => [...content.querySelectorAll("a, button, summary")];
  const listTables = () => [...content.querySelectorAll(".scroll")];
  const focusedIndex = listControls().indexOf(document.activeElement);
  const scrollOffsets = listTables().map((tableElement) => tableElement.scrollLeft);
  setChildren(content, [...next.childNodes]);
  listControls()[focusedIndex]?.focus({ preventScroll: true });
  listTables().forEach((tableElement, index) => (tableElement.scrollLeft = scrollOffsets[index] ?? 0));
}

/** Refresh a region while it is attached and `shouldPoll()` is true. The interval grows with the response time. */
export function startPolling(element, shouldPoll = () => true) {
  async function pollOnce() {
    if (!element.isConnected) return;
    const started = performance.now();
    if (shouldPoll() && !document.hidden && getSelection().isCollapsed) await element.refresh();
    setTimeout(pollOnce, Math.max(POLL_INTERVAL_MS, 5 * (performance.now() - started)));
  }
  setTimeout(pollOnce, POLL_INTERVAL_MS);
  return element;
}

export function debounce(action, delayMs = 250) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delayMs);
  };
}
