// A line chart in SVG. A pointer, a touch or the arrow keys select an index, whose values are written out.

import { createLegend, html, render, svg } from "./dom.js";
import { formatInterval } from "./format.js";

const MARGIN = { top: 16, right: 10, bottom: 24 };
const LABEL_PIXELS = 100;

function computeTicks(min, max, maxCount) {
  if (min === max) [min, max] = [Math.min(0, min), Math.max(0, max) || 1];
  const roughStep = (max - min) / maxCount;
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= roughStep * 0.999);
  const first = Math.floor(min / step + 1e-9);
  return Array.from({ length: Math.ceil(max / step - 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

/** A missing value breaks the line, and a value between two missing ones is drawn as a dot. */
function buildLinePath(values, x, y) {
  const buildSegment = (value, index) => `${values[index - 1] == null ? "M" : "L"}${x(index)},${y(value)}h0`;
  return values.map((value, index) => (value == null ? "" : buildSegment(value, index))).join("");
}

function buildBandPoints({ low, high }, x, y) {
  const buildEdge = (values) => values.flatMap((value, index) => (value == null ? [] : [`${x(index)},${y(value)}`]));
  return [...buildEdge(high), ...buildEdge(low).reverse()].join(" ");
}

function computeLayout({ size, lines, band, format }, width, height) {
  const values = [...lines.flatMap((line) => line.values), ...(band ? [...band.low, ...band.high] : [])].filter((value) => value != null);
  const [min, max] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const ticks = computeTicks(min > 0 && min < max * 0.6 ? 0 : min, max, Math.max(2, Math.floor(height / 36)));
  const left = 14 + 7.5 * Math.max(...ticks.map((value) => format(value).length));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (index) => left + (right - left) * (size > 1 ? index / (size - 1) : 0.5);
  const y = (value) => bottom - ((bottom - MARGIN.top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  return { width, height, ticks, left, right, bottom, x, y };
}

function drawPlot(plot, { width, height, ticks, left, right, bottom, x, y }, selectedIndex) {
  const { size, lines, band, format, originIndex, tickOffset = 0 } = plot;
  const minStride = Math.ceil((size * LABEL_PIXELS) / (right - left));
  const stride = [1, 2, 3, 4, 6, 12, 24].find((step) => step >= minStride) ?? minStride;
  const tickIndices = Array.from({ length: size }, (_, index) => index).filter((index) => (index + tickOffset) % stride === 0);
  const getAnchor = (index) => (x(index) < 36 ? "start" : x(index) > width - 36 ? "end" : "middle");
  const drawMarker = (index) => svg("line", { class: "marker", x1: x(index), x2: x(index), y1: MARGIN.top, y2: bottom });
  return svg(
    "svg",
    { width, height, "aria-hidden": true },
    ticks.map((value) => svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) })),
    ticks.map((value) => svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value))),
    tickIndices.map((index) => svg("text", { x: x(index), y: height - 5, "text-anchor": getAnchor(index) }, plot.formatTick(index))),
    band && svg("polygon", { class: "band", points: buildBandPoints(band, x, y) }),
    originIndex != null && [drawMarker(originIndex), svg("text", { x: x(originIndex), y: 10, "text-anchor": "middle" }, "issued")],
    lines.map((line) => svg("path", { class: `line ${line.kind}`, d: buildLinePath(line.values, x, y) })),
    lines.map(({ kind, values }) => {
      const index = selectedIndex ?? values.findLastIndex((value) => value != null);
      return values[index] != null && svg("circle", { class: `dot ${kind}`, cx: x(index), cy: y(values[index]), r: 3.5 });
    }),
    selectedIndex != null && drawMarker(selectedIndex),
  );
}

function createTooltip({ lines, band, format, formatTitle }, { width, x }, index) {
  const rows = lines.filter((line) => line.values[index] != null).map((line) => [line.name, format(line.values[index])]);
  if (band?.low[index] != null) rows.push([band.name, formatInterval(band.low[index], band.high[index])]);
  const style = x(index) > width / 2 ? { right: `${width - x(index) + 10}px` } : { left: `${x(index) + 10}px` };
  return html("div.tooltip", { style }, formatTitle(index), rows.map(([name, text]) => html("div", {}, `${name} `, html("b", {}, text))));
}

/**
 * A plot has `size` evenly spaced indices, named by `formatTick(index)` and `formatTitle(index)`.
 * Each of its `lines` has a `kind`, a `name`, and `values` by index.
 */
export function createChart() {
  const [picture, readout, legend] = [html("div"), html("div", { "aria-live": "polite" }), html("div")];
  const area = html("div.chart", { tabindex: 0, role: "group" }, picture, readout);
  const element = html("div.figure-box", { hidden: "" }, area, legend);
  let plot;
  let layout;
  let selectedIndex;

  function select(index) {
    if (!plot || !area.clientWidth) return;
    selectedIndex = index == null ? undefined : Math.max(0, Math.min(plot.size - 1, index));
    layout = computeLayout(plot, area.clientWidth, area.clientHeight);
    render(picture, drawPlot(plot, layout, selectedIndex));
    render(readout, selectedIndex != null && createTooltip(plot, layout, selectedIndex));
  }

  area.onpointermove = area.onpointerdown = ({ clientX }) => {
    const fraction = (clientX - area.getBoundingClientRect().left - layout.left) / (layout.right - layout.left);
    select(Math.round(fraction * (plot.size - 1)));
  };
  area.onpointerleave = ({ pointerType }) => pointerType === "mouse" && select(undefined);
  area.onblur = () => select(undefined);
  area.onkeydown = (event) => {
    const index = selectedIndex ?? plot.originIndex ?? 0;
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: plot.size }[event.key];
    if (next == null) return;
    event.preventDefault();
    select(next);
  };
  new ResizeObserver(() => select(selectedIndex)).observe(area);

  /** Without a plot the chart is hidden. */
  function show(nextPlot) {
    element.hidden = !(plot = nextPlot);
    if (!plot) return;
    area.ariaLabel = `${plot.label}. The arrow keys read its values.`;
    const entries = [...plot.lines.map((line) => [line.kind, line.name]).reverse(), ...(plot.band ? [["band", plot.band.name]] : [])];
    render(legend, createLegend(entries));
    select(selectedIndex);
  }
  return { element, show };
}

export function createSparkline(values) {
  const known = values.filter((value) => value != null);
  const [min, max] = [Math.min(0, ...known), Math.max(0, ...known)];
  const x = (index) => (100 * index) / Math.max(1, values.length - 1);
  const path = svg("path", { class: "line model", d: buildLinePath(values, x, (value) => 22 - (20 * (value - min)) / (max - min || 1)) });
  return svg("svg", { class: "sparkline", viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true }, path);
}
