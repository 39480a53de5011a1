// Builds elements from data. Strings only ever become text nodes, so no id or label is read as markup.

const toNodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : new Text(child)));

function initialize(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...toNodes(children));
  return element;
}

/** `selector` is a tag, and then any classes: "div.card.wide". */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return initialize(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export function svg(tag, attributes = {}, ...children) {
  return initialize(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function patchNode(current, next) {
  if (current.nodeName !== next.nodeName) return current.replaceWith(next);
  if (current.isEqualNode(next)) return;
  if (current instanceof Text) return void (current.data = next.data);
  for (const name of current.getAttributeNames()) if (!next.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of next.attributes) {
    // The content security policy forbids setting the style attribute.
    if (name === "style") current.style.cssText = value;
    else current.setAttribute(name, value);
  }
  render(current, [...next.childNodes]);
}

/** Makes `children` the content of `element` by patching what is there, which keeps the focus and a pending click. */
export function render(element, ...children) {
  const [current, next] = [[...element.childNodes], toNodes(children)];
  next.forEach((node, index) => (current[index] ? patchNode(current[index], node) : element.append(node)));
  for (const node of current.slice(next.length)) node.remove();
  return element;
}

export const createPlaceholder = (text) => html("p.empty", {}, text);

/** Returns a section, and the parts of it to `render` into. `fixed` elements stay between the caption and the body. */
export function createCard(id, title, controls = [], fixed = []) {
  const [heading, caption, body] = [html("h2", {}, title), html("p.caption"), html("div.body")];
  const head = html("div.head", {}, html("div", {}, heading, caption), html("div.controls", {}, controls));
  return { element: html("section", { id }, head, fixed, body), heading, caption, body };
}

/** Its options are replaced only when they change, so that it stays open while the page updates. */
export function createSelect(label, onChange) {
  const element = html("select", { "aria-label": label, hidden: "", onchange: () => onChange(element.value) });
  let renderedOptions;
  function update(values, value, getText = String) {
    const options = JSON.stringify(values.map((item) => [item, getText(item)]));
    if (options !== renderedOptions) element.replaceChildren(...values.map((item) => new Option(getText(item), item)));
    if (element.value !== String(value)) element.value = value;
    renderedOptions = options;
    element.hidden = !values.length;
  }
  return { element, update };
}

/** Each of `entries` is a series' class and its name. */
export const createLegend = (entries) =>
  html("div.legend", {}, entries.map(([kind, name]) => html("span", {}, html("i", { class: kind }), name)));

/** The first cell of each row is its header. A keyboard can scroll the table. */
export function createTable(label, headers, rows) {
  const createRow = ([first, ...others]) => html("tr", {}, html("th", { scope: "row" }, first), others.map((cell) => html("td", {}, cell)));
  const head = html("tr", {}, headers.map((header) => (header.nodeName === "TH" ? header : html("th", { scope: "col" }, header))));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, rows.map(createRow)));
  return html("div.table", { tabindex: 0, role: "group", "aria-label": label }, table);
}
