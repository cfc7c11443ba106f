// The review queue of stop samples: agent turns that ended in text and matched no pattern.

import { encodePath, getJson, listModelNames, sendJson } from "./api.js";
import { h } from "./dom.js";
import { createFieldFactory, createSelect } from "./fields.js";
import { formatTimestamp } from "./format.js";
import { openPatternDialog } from "./patterns.js";
import { getRequestUrl } from "./request.js";
import { createAsyncRegion, createBadge, createButton, createCard, createEmptyState, createHeading, openDialog, showToast } from "./widgets.js";

const FILTERS = [["", "All endings"], ["true", "Judged premature"], ["false", "Judged finished"]];

const renderVerdict = ({ premature }) =>
  premature == null ? createBadge("not judged") : premature ? createBadge("premature", "warn") : createBadge("finished", "good");

async function chooseClassifier() {
  const [setting, suggestions] = await Promise.all([getJson("v1/endings/classifier"), listModelNames()]);
  const hint = "It reads the end of each turn in the background. Leave it empty to judge none.";
  const field = createFieldFactory(setting).text("model", "Model", { suggestions, hint });
  await openDialog("Classifier", field, "Save", () => sendJson("PUT", "v1/endings/classifier", setting));
}

export function renderPage() {
  let premature = "";

  function renderStopSample(stopSample) {
    const path = encodePath`v1/endings/${stopSample.id}`;
    const promoteSample = (fields) => sendJson("POST", `${path}/promote`, fields).then(({ pattern }) => showToast(`Added the pattern “${pattern}”.`));
    const editPattern = () => openPatternDialog("Promote to a pattern", { pattern: stopSample.suggestion }, promoteSample, stopSample.tail);
    const origin = h("a", { href: getRequestUrl({ id: stopSample.request_id, owner: stopSample.owner }) }, formatTimestamp(stopSample.at));
    return createCard(
      null,
      h(".row", renderVerdict(stopSample), h("small.grow", origin, ` · ${stopSample.owner} · ${stopSample.model}`)),
      h("pre", { dir: "auto" }, stopSample.tail),
      stopSample.reasoning && h("p.soft", stopSample.reasoning),
      h(
        ".row",
        h("p.grow", stopSample.suggestion && [h("span.soft", "Would catch "), h("code", stopSample.suggestion)]),
        h(
          ".row",
          createButton("Dismiss", () => sendJson("DELETE", path).then(list.refresh)),
          createButton("Edit first", () => editPattern().then(list.refresh)),
          stopSample.suggestion && createButton("Promote", () => promoteSample({}).then(list.refresh), stopSample.premature === false ? "" : "primary"),
        ),
      ),
    );
  }

  const list = createAsyncRegion(async () => {
    const { data } = await getJson("v1/endings", { premature });
    return data.length ? data.map(renderStopSample) : createCard(null, createEmptyState("Nothing to review", "Agent turns that end in text, and match no pattern, wait here."));
  });
  const filter = createSelect("Verdict", FILTERS, premature, (value) => ((premature = value), list.refresh()));
  return [createHeading("Tool endings", "How agents' turns ended without a tool call. Promote one to a stop pattern, and the same words are caught next time.", filter, createButton("Classifier", chooseClassifier)), list];
}
