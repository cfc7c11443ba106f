// Build elements. A string always becomes a text node, so nothing that a user or a model wrote can become markup.

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function buildElement(createElement, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = createElement(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, rest);
}

/** `h("a.button", { href }, "text", child)`. The attributes are optional, and false or null children are skipped. */
export const h = (selector, ...rest) => buildElement((tag) => document.createElement(tag), selector, rest);

export const createSvgElement = (selector, ...rest) =>
  buildElement((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);

export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
  return element;
}
