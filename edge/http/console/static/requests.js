// The list of finished requests.

import { appendQuery, downloadFile, getJson } from "./api.js";
import { h } from "./dom.js";
import { createSelect } from "./fields.js";
import { formatCost, formatCount, formatDuration, formatTimestamp } from "./format.js";
import { getRequestUrl, renderOutcomeBadge, renderRequest } from "./request.js";
import { createAsyncRegion, createButton, createCard, createEmptyState, createHeading, createNotice, createTable, debounce, startPolling } from "./widgets.js";

const PATHS = [["", "Any path"], ["pipeline", "Pipeline"], ["cache", "Cache"], ["direct", "Direct"]];
const STATUSES = [["", "Any outcome"], ["ok", "Answered"], ["error", "Failed"]];

const renderTitle = (row) => row.question || h("span.soft", row.path === "direct" ? "Direct call, text not logged" : "No text");

export function renderPage({ principal, item, query }) {
  if (item) return renderRequest(item, query.owner);
  const filter = { q: "", path: "", status: "", ...query };
  let pageCursors = []; // the `after` cursor of each page up to the current one

  const columns = [
    ["Time", (row) => h("span.soft", formatTimestamp(row.received_at)), "wide-only"],
    ["Request", (row) => h("a", { href: getRequestUrl(row), dir: "auto" }, renderTitle(row)), "main"],
    principal.admin && ["Owner", (row) => row.owner, "short.wide-only"],
    ["Model", (row) => row.model, "short.wide-only"],
    ["Outcome", renderOutcomeBadge],
    ["Tokens", (row) => formatCount(row.input_tokens + row.output_tokens), "number.wide-only"],
    ["Cost", formatCost, "number.wide-only"],
    ["Took", (row) => formatDuration(row.duration_ms), "number"],
  ];

  const list = createAsyncRegion(async () => {
    const { data, next, complete } = await getJson("v1/requests", { ...filter, after: pageCursors.at(-1) });
    const emptyState = Object.values(filter).some(Boolean)
      ? createEmptyState("No request matches", "Try fewer words, or another filter.")
      : createEmptyState("No requests yet", "Ask something in the ", h("a", { href: "#/playground" }, "playground"), ".");
    const createPageHandler = (cursors) => () => ((pageCursors = cursors), list.refresh());
    return [
      !complete && createNotice("Still reading the log, so the newest requests may be missing.", "warn"),
      createCard(null, createTable(columns, data, emptyState)),
      h(".row", pageCursors.length > 0 && createButton("Newer", createPageHandler(pageCursors.slice(0, -1))), next && createButton("Older", createPageHandler([...pageCursors, next]))),
    ];
  });

  const scheduleSearch = debounce(() => {
    if (!list.isConnected) return;
    pageCursors = [];
    history.replaceState(null, "", appendQuery("#/requests", filter));
    list.refresh();
  });
  const createFilterHandler = (name) => (value) => ((filter[name] = value), scheduleSearch());
  const searchAttributes = { type: "search", "aria-label": "Search", placeholder: "Search questions, answers, models and ids", maxlength: 200 };

  return [
    createHeading(
      "Requests",
      filter.owner ? `Those of ${filter.owner}, newest first.` : "Finished requests, newest first.",
      createButton("Export CSV", () => downloadFile(appendQuery("v1/requests.csv", filter), "requests.csv")),
    ),
    h(
      ".row",
      h("input.grow", { ...searchAttributes, value: filter.q, oninput: (event) => createFilterHandler("q")(event.target.value) }),
      createSelect("Path", PATHS, filter.path, createFilterHandler("path")),
      createSelect("Outcome", STATUSES, filter.status, createFilterHandler("status")),
    ),
    startPolling(list),
  ];
}
