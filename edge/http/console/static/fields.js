// Form controls bound to the properties of an object.

import { h } from "./dom.js";

let fieldCount = 0;
const generateId = () => `field-${++fieldCount}`;

/** `choices` are values, or pairs of a value and its text. */
export function createSelect(label, choices, selectedValue, onSelect) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const options = pairs.map(([value, text]) => h("option", { selected: value === selectedValue }, text));
  return h("select", { "aria-label": label, oninput: (event) => onSelect(pairs[event.target.selectedIndex][0]) }, options);
}

/**
 * Factories of labelled controls for the keys of `object`. `path` is the object's field path in API errors, so that
 * an error can mark its control. An emptied control sets its key to `blank`.
 */
export function createFieldFactory(object, path = "") {
  function createLabelledField(key, label, control, { hint, suggestions, fullWidth } = {}) {
    Object.assign(control, { id: generateId(), name: path + key });
    const list = suggestions && h("datalist", { id: generateId() }, suggestions.map((value) => h("option", { value })));
    const hintElement = hint && h("small", { id: generateId() }, hint);
    if (list) control.setAttribute("list", list.id);
    if (hintElement) control.setAttribute("aria-describedby", hintElement.id);
    return h(fullWidth ? ".field.whole" : ".field", h("label", { for: control.id }, label), control, list, hintElement);
  }

  function createTextField(tag, attributes, key, label, options = {}) {
    const { blank = null, parse = (text) => text, format = (value) => value, placeholder, required } = options;
    const control = h(tag, { placeholder, required, autocomplete: "off", spellcheck: "false", ...attributes });
    control.value = object[key] == null ? "" : format(object[key]);
    control.addEventListener("input", () => (object[key] = control.value === "" ? blank : parse(control.value)));
    return createLabelledField(key, label, control, options);
  }

  const parseList = (text) => text.split(",").map((item) => item.trim()).filter(Boolean);
  // Non-numeric text is sent unchanged, so that the server's validation error names the field.
  const parseNumber = (text) => (text.trim() && Number.isFinite(Number(text)) ? Number(text) : text);

  return {
    text: (key, label, options) => createTextField("input", {}, key, label, options),
    password: (key, label, options) => createTextField("input", { type: "password" }, key, label, options),
    number: (key, label, options) => createTextField("input", { inputmode: "decimal" }, key, label, { parse: parseNumber, ...options }),
    list: (key, label, options) => createTextField("input", {}, key, label, { parse: parseList, format: (values) => values.join(", "), ...options }),
    textarea: (key, label, options) => createTextField("textarea", { rows: options?.rows ?? 2 }, key, label, { fullWidth: true, ...options }),
    select: (key, label, choices, options) =>
      createLabelledField(key, label, createSelect(null, choices, object[key] ?? null, (value) => (object[key] = value)), options),
    checkbox(key, label, hint) {
      const oninput = (event) => (object[key] = event.target.checked);
      const checkbox = h("input", { type: "checkbox", name: path + key, checked: Boolean(object[key]), oninput });
      return h("label.check", checkbox, h("span", label, hint && h("small", hint)));
    },
  };
}
