// Building and updating elements. A string only ever becomes a text node, never markup.

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);

export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Make a parent's children like these, keeping the elements that have focus or a selection. */
export function render(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((node, index) => {
    makeWay(parent, index, node, wanted);
    const present = parent.childNodes[index];
    if (!present) parent.append(node);
    else if (present === node) return;
    else if (!isSameThing(present, node)) present.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) update(present, node);
    else if (present.textContent !== node.textContent) present.textContent = node.textContent;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// When a list gains or loses an item, the other items stay the elements that they were.
function makeWay(parent, index, node, wanted) {
  const present = parent.childNodes[index];
  if (present?.given?.key == null || isSameThing(present, node)) return;
  const later = [...parent.childNodes].slice(index + 1);
  if (wanted.slice(index + 1).some((other) => isSameThing(present, other))) present.before(node);
  else if (node.given?.key != null && later.some((other) => isSameThing(other, node))) {
    present.remove();
    makeWay(parent, index, node, wanted);
  }
}

/** A sentence of Duto's, with what it has in backticks as code. */
export const sentence = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

function fill(element, properties = {}, ...children) {
  element.given = properties;
  for (const [name, value] of Object.entries(properties)) set(element, name, value);
  element.append(...nodes(children));
  return element;
}

function set(element, name, value) {
  if (name === "key") return;
  if (name.startsWith("on")) element[name] = value ?? null;
  // The Content-Security-Policy forbids the attribute, but not the property.
  else if (name === "style") element.style.cssText = value ?? "";
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}

// What is left out still takes a place, so that its coming and going moves no sibling.
const nodes = (children) =>
  children.flat(Infinity).map((child) => {
    if (child instanceof Node) return child;
    const text = document.createTextNode("");
    text.textContent = child === false ? "" : (child ?? "");
    return text;
  });

const isSameThing = (a, b) => a.nodeName === b.nodeName && a.given?.key === b.given?.key;

function update(present, wanted) {
  for (const name of Object.keys({ ...present.given, ...wanted.given })) {
    if (present.given[name] !== wanted.given[name]) set(present, name, wanted.given[name]);
  }
  present.given = wanted.given;
  render(present, ...wanted.childNodes);
}
