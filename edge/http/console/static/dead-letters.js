// The dead-letter queue: records that a stage failed to process.

import { encodePath, getJson, sendJson } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatPlural, formatTimestamp } from "./format.js";
import { createAsyncRegion, createBadge, createButton, createCard, createEmptyState, createHeading, showToast } from "./widgets.js";

export function renderPage() {
  function renderDeadLetter(deadLetter) {
    const path = encodePath`v1/dead-letters/${deadLetter.id}`;
    const origin = [formatTimestamp(deadLetter.at), `${deadLetter.stage} stage`, deadLetter.owner, deadLetter.request_id, formatPlural(deadLetter.bytes, "byte")];
    async function redriveRecord() {
      const { topic, job_id } = await sendJson("POST", `${path}/redrive`);
      showToast(job_id ? `Sent again, as the job ${job_id}.` : `Sent again to ${topic}.`);
      await list.refresh();
    }
    return createCard(
      null,
      h(".row", createBadge(deadLetter.code.replaceAll("_", " "), "bad"), h("small.grow", origin.filter(Boolean).join(" · "))),
      h(".prose", deadLetter.message),
      deadLetter.preview && h("pre", deadLetter.preview),
      h(".row", createButton("Send again", redriveRecord), createButton("Dismiss", () => sendJson("DELETE", path).then(list.refresh))),
    );
  }

  const list = createAsyncRegion(async () => {
    const { total, dead_letters: deadLetters } = await getJson("v1/dead-letters");
    if (!total) return createCard(null, createEmptyState("No dead letters", "A record that a stage gives up on would wait here."));
    return [deadLetters.map(renderDeadLetter), total > deadLetters.length && h("p.soft", `These are the newest of ${formatCount(total)}.`)];
  });
  return [createHeading("Dead letters", "Records that a stage could not handle."), list];
}
