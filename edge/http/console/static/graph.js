// Search the knowledge graph, and list, add and delete its sources.

import { appendQuery, getJson, sendJson } from "./api.js";
import { h } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { formatCount, formatPercent, formatPlural, formatTimestamp } from "./format.js";
import { renderGraph } from "./graph-layout.js";
import { createAsyncRegion, createBadge, createButton, createCard, createDisclosure, createEmptyState, createHeading, createTable, createTextBlock, openDialog, showToast, startPolling } from "./widgets.js";

const SHARED = "*";
const PAGE_PADDING = 56;
const POLL_DURATION_MS = 180_000; // listing the sources reads every passage, so poll only during ingestion

function renderFactTable({ entities, edges }) {
  const names = new Map(entities.map((entity) => [entity.id, entity.name]));
  const renderFact = (edge) => [names.get(edge.from), h("span.soft", ` ${edge.relation} `), names.get(edge.to), " ", edge.contradicted && createBadge("contradicted", "warn")];
  const columns = [["Fact", renderFact, "wraps"], ["Source", (edge) => edge.source, "short.wide-only"], ["Trust", (edge) => formatPercent(edge.trust), "number"]];
  return createDisclosure("The same as a table", createTable(columns, edges));
}

const renderPassage = ({ title, source, text, shared, trust }) =>
  h(".inset", h(".row", h("strong", title || source), title && h("small", source), shared && createBadge("shared", "accent"), h("small", `trust ${formatPercent(trust)}`)), createTextBlock(text));

const renderProgress = ({ unread: pendingCount, problem: lastError }) => pendingCount > 0 && h("small", lastError ?? `${formatPlural(pendingCount, "passage")} not read for facts`);

export function renderPage({ principal, query }) {
  const search = { q: "", owner: "", ...query };
  const ownerFilter = { owner: search.owner };
  const owner = search.owner || principal.owner;
  const learnCommand = `moebus learn ${owner === SHARED ? "--shared " : owner === "admin" ? "" : `--owner ${owner} `}PATH`;
  const getEntityUrl = (q) => appendQuery("#/graph", { ...search, q });

  let pollDeadline = 0;

  async function addDocument() {
    const newDocument = { shared: search.owner === SHARED };
    const field = createFieldFactory(newDocument);
    const form = [
      field.text("source", "Name", { required: true, placeholder: "handbook.md" }),
      field.textarea("text", "Text", { required: true, rows: 8, hint: "For files and directories, use moebus learn" }),
      principal.admin && field.checkbox("shared", "Share with every owner"),
    ];
    const path = appendQuery("v1/memory", search.owner === SHARED ? {} : ownerFilter);
    await openDialog("Add a document", form, "Learn", () => sendJson("POST", path, newDocument).then(() => showToast("Queued. It is learned in the background.")));
    pollDeadline = Date.now() + POLL_DURATION_MS;
  }

  async function deleteSource({ source, owner }) {
    const sendDeletion = () => sendJson("DELETE", appendQuery("v1/memory", { owner, source }));
    await openDialog(`Forget ${source}?`, h("p", "Its passages and facts are deleted."), "Forget", sendDeletion);
    await resultsRegion.refresh();
  }

  const sourceColumns = [
    ["Source", (row) => [row.source, " ", row.owner === SHARED && createBadge("shared", "accent"), renderProgress(row)], "main"],
    ["Kind", (row) => row.kind, "wide-only"],
    ["Passages", (row) => formatCount(row.passages), "number.wide-only"],
    ["Facts", (row) => formatCount(row.facts), "number"],
    ["Learned", (row) => formatTimestamp(row.learned_at), "wide-only"],
    ["", (row) => (principal.admin || row.owner !== SHARED) && createButton("Forget", () => deleteSource(row), "small.danger"), "number"],
  ];

  // A search includes the shared namespace. A listing does not, so it needs one request per owner.
  const owners = [...new Set([search.owner, SHARED])];
  const listSources = async (owner) => (await getJson("v1/memory", { owner })).sources.map((row) => ({ ...row, owner }));
  async function searchGraph() {
    const parts = await Promise.all((search.q.trim() ? [search.owner] : owners).map((owner) => getJson("v1/memory/search", { ...search, owner })));
    return Object.fromEntries(["passages", "entities", "edges"].map((name) => [name, parts.flatMap((part) => part[name])]));
  }

  const resultsRegion = createAsyncRegion(async () => {
    const [result, ...lists] = await Promise.all([searchGraph(), ...owners.map(listSources)]);
    const sources = lists.flat();
    const width = document.getElementById("page").clientWidth - PAGE_PADDING;
    const emptyState = search.q ? createEmptyState("Nothing found", "Try other words.") : createEmptyState("Nothing learned yet", "Add a document, or run ", h("code", learnCommand), ".");
    return [
      result.edges.length > 0 && createCard(["Facts", h("small", "Choose an entity to search for it")], renderGraph(result, { width, searchText: search.q, getEntityUrl }), renderFactTable(result)),
      result.passages.length ? createCard("Passages", result.passages.map(renderPassage)) : createCard(null, emptyState),
      sources.length > 0 && createCard("Sources", createTable(sourceColumns, sources)),
    ];
  });

  const createSearchInput = (kind, name, label, placeholder) => h(kind, { type: "search", name, value: search[name], "aria-label": label, placeholder });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = appendQuery("#/graph", Object.fromEntries(new FormData(event.target)));
  }

  return [
    createHeading("Knowledge", `What the team has learned for ${owner === SHARED ? "every owner" : `the owner ${owner}`}, from documents and from its own answers.`, createButton("Add a document", addDocument, "primary")),
    h("form.row", { onsubmit }, createSearchInput("input.grow", "q", "Search", "Ask, or name an entity"), principal.admin && createSearchInput("input", "owner", "Owner", "Owner, or * for shared"), h("button", "Search")),
    startPolling(resultsRegion, () => Date.now() < pollDeadline),
  ];
}
