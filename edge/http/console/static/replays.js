// The reports of past replays.

import { callApi, downloadFile, encodePath, getJson, sendJson } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatTimestamp, formatUsd } from "./format.js";
import { createAsyncRegion, createBadge, createButton, createCard, createEmptyState, createHeading, createTable, openDialog } from "./widgets.js";

async function renderReport(id) {
  const path = encodePath`v1/replays/${id}/report`;
  const page = await (await callApi("GET", path)).text();
  const frame = h("iframe.report", { src: "console/viewer.html", title: "Replay report" });
  frame.addEventListener("load", () => frame.contentWindow.postMessage(page, "*"), { once: true });
  return [createHeading("Replay report", h("code", id), createButton("Download", () => downloadFile(path, `replay-${id}.html`))), frame];
}

export function renderPage({ item }) {
  if (item) return renderReport(item);

  async function deleteReport({ id, title }) {
    await openDialog("Delete this report?", h("p", title), "Delete", () => sendJson("DELETE", encodePath`v1/replays/${id}`));
    await list.refresh();
  }

  const columns = [
    ["Time", (report) => h("span.soft", formatTimestamp(report.created_at)), "wide-only"],
    ["Replay", (report) => h("a", { href: encodePath`#/replays/${report.id}` }, report.title), "main"],
    ["Changed", (report) => `${formatCount(report.changed)} of ${formatCount(report.compared)}`, "number"],
    ["Cost", (report) => formatUsd(report.spent), "number.wide-only"],
    ["Verdict", ({ verdict }) => verdict && createBadge(verdict, verdict === "passed" ? "good" : "bad")],
    ["", (report) => createButton("Delete", () => deleteReport(report), "small.danger"), "number"],
  ];
  const renderEmptyState = () => createEmptyState("No reports yet", "Try a change on past traffic: ", h("code", "moebus replay --since 1d --template new.json"));
  const list = createAsyncRegion(async () => createCard(null, createTable(columns, (await getJson("v1/replays")).data, renderEmptyState())));
  return [createHeading("Replays", "How a change would have answered past requests."), list];
}
