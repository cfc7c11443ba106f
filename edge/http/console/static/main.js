// Authenticate the user, and route by the URL fragment: #/PAGE/ITEM?QUERY.

import { getJson, saveKey } from "./api.js";
import { h, setChildren } from "./dom.js";
import { renderSignInForm } from "./sign-in.js";
import { createButton, createEmptyState, createNotice } from "./widgets.js";

// A page's module exports `renderPage({ principal, item, query })`, and is fetched when the page is first opened.
const PAGES = [
  { name: "overview", title: "Overview" },
  { name: "requests", title: "Requests" },
  { name: "playground", title: "Playground" },
  { name: "graph", title: "Knowledge" },
  { name: "templates", title: "Templates", group: "Team" },
  { name: "profiles", title: "Profiles" },
  { name: "roles", title: "Roles", admin: true },
  { name: "patterns", title: "Stop patterns", group: "Agents", admin: true },
  { name: "endings", title: "Tool endings", admin: true },
  { name: "keys", title: "Keys", group: "Operate", admin: true },
  { name: "dead-letters", title: "Dead letters", admin: true },
  { name: "replays", title: "Replays", admin: true },
  { name: "help", title: "Connect", group: "Help", open: true },
];

const [main, navigation, account] = ["page", "pages", "account"].map((id) => document.getElementById(id));
let principal = null;
let latestSequenceNumber = 0;

// An editor sets `data-unsaved` on its form while it has unsaved changes.
const hasUnsavedChanges = () => main.querySelector("[data-unsaved]") !== null;
const confirmNavigation = () => !hasUnsavedChanges() || confirm("Leave this page, and lose the changes that are not saved?");

function parseLocation() {
  const defaultPage = location.pathname.endsWith("/help") ? "help" : "overview";
  const [, name, item = "", query] = location.hash.match(/^#\/([^/?]+)\/?([^?]*)\??(.*)$/) ?? [null, defaultPage];
  return { name, item, query: Object.fromEntries(new URLSearchParams(query)) };
}

function renderNavigation(currentPage) {
  const renderLink = ({ name, title, group }) => [
    group && h("small", group),
    h("a", { href: `#/${name}`, "aria-current": name === currentPage && "page" }, title),
  ];
  const visible = PAGES.filter((page) => (principal ? principal.admin || !page.admin : page.open || page === PAGES[0]));
  setChildren(navigation, visible.map(renderLink));
  navigation.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  setChildren(account, principal && h("small", principal.has_keys ? principal.owner : "No keys: loopback only"), principal?.has_keys && createButton("Sign out", signOut, "small"));
}

function signOut() {
  if (!confirmNavigation()) return;
  saveKey(null);
  initializeConsole();
}

async function renderContent(page, item, query) {
  if (!page) return createEmptyState("There is no such page.");
  if (!principal && !page.open) return renderSignInForm(initializeConsole);
  if (page.admin && !principal.admin) return createEmptyState("This page needs an admin key.");
  return (await import(`./${page.name}.js`)).renderPage({ principal, item: decodeURIComponent(item), query });
}

async function renderCurrentPage() {
  const sequenceNumber = ++latestSequenceNumber;
  const { name, item, query } = parseLocation();
  const page = PAGES.find((candidate) => candidate.name === name);
  renderNavigation(name);
  const parts = await renderContent(page, item, query).catch((error) => createNotice(error.message));
  if (sequenceNumber !== latestSequenceNumber) return;
  for (const dialogElement of document.querySelectorAll("dialog")) dialogElement.close();
  document.title = page ? `${page.title} · moebus` : "moebus";
  setChildren(main, h(".stack", [parts]));
  scrollTo(0, 0);
  (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
}

async function initializeConsole() {
  principal = null;
  try {
    principal = await getJson("v1/me");
  } catch (error) {
    if (error.status !== 401) return setChildren(main, h(".stack.narrow", createNotice(error.message), createButton("Try again", initializeConsole)));
    saveKey(null);
  }
  await renderCurrentPage();
}

addEventListener("hashchange", ({ oldURL }) => (confirmNavigation() ? renderCurrentPage() : history.pushState(null, "", oldURL)));
addEventListener("beforeunload", (event) => hasUnsavedChanges() && event.preventDefault());
addEventListener("signed-in", initializeConsole);
addEventListener("unauthorized", () => principal && initializeConsole());
initializeConsole();
