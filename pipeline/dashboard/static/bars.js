// Labelled horizontal bars.

import { html } from "./dom.js";

/** Each row has a `label`, a `value` and its `text`. If any value is negative, the bars grow both ways. */
export function createBars(rows, className = "") {
  const min = Math.min(0, ...rows.map((row) => row.value));
  const range = Math.max(0, ...rows.map((row) => row.value)) - min || 1;
  const toWidth = (value) => `${(100 * value) / range}%`;
  const createItem = ({ label, value, text }) => {
    const style = { marginLeft: toWidth(Math.min(value, 0) - min), width: toWidth(Math.abs(value)) };
    const bar = html("span.track", {}, html(value < 0 ? "i.negative" : "i", { style }));
    return html("li", {}, html("span.label", {}, label), html("span.value", {}, text), bar);
  };
  return html("ol", { class: `bars ${className}` }, rows.map(createItem));
}
