// The sign-in form for an API key.

import { callApi, saveKey } from "./api.js";
import { h, setChildren } from "./dom.js";
import { createFieldFactory } from "./fields.js";
import { createNotice } from "./widgets.js";

export function renderSignInForm(onSignedIn) {
  const credentials = { key: "", remember: false };
  const field = createFieldFactory(credentials);
  const errorNotice = createNotice("");
  const keyField = field.password("key", "API key", { required: true, parse: (text) => text.trim() });
  keyField.querySelector("input").dataset.focus = "";

  async function onsubmit(event) {
    event.preventDefault();
    try {
      if (!/^[ -~]+$/.test(credentials.key)) throw new Error("A key has only ASCII characters.");
      await callApi("GET", "v1/me", { key: credentials.key });
      saveKey(credentials.key, credentials.remember);
      onSignedIn();
    } catch (error) {
      setChildren(errorNotice, error.status === 401 ? "That key is not valid." : error.message);
    }
  }

  return h(
    "form.card.narrow",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.soft", "Use your own key. An operator can make one with ", h("code", "moebus keys create"), "."),
    keyField,
    field.checkbox("remember", "Stay signed in on this device"),
    errorNotice,
    h("button.primary", "Sign in"),
  );
}
