// Formats numbers and times.

const MISSING = "–";
const HOUR_MS = 3600e3;
const CLOCK = { hour: "2-digit", minute: "2-digit" };
const significantFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const timeFormats = new Map();
let timeZone;

export const formatCount = (value) => (value == null ? MISSING : integerFormat.format(value));
export const formatNumber = (value) => (value == null || Math.abs(value) >= 1000 ? formatCount(value) : significantFormat.format(value));
export const formatSigned = (value) => (value > 0 ? "+" : value < 0 ? "−" : "") + formatNumber(value && Math.abs(value));
export const formatPercent = (fraction, decimals = 0) => `${Number((fraction * 100).toFixed(decimals))}%`;
export const formatInterval = (low, high) => `${formatNumber(low)} to ${formatNumber(high)}`;
export const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

export function formatDuration(seconds) {
  if (seconds >= 2 * 86400) return `${formatNumber(seconds / 86400)} days`;
  if (seconds >= 3600) return `${formatNumber(seconds / 3600)} h`;
  return seconds >= 60 ? `${formatNumber(seconds / 60)} min` : `${formatNumber(seconds)} s`;
}

/** With undefined, times are in the browser's zone. */
export function setTimeZone(name) {
  timeZone = name;
}

function formatParts(time, parts) {
  const options = { ...parts, timeZone };
  const key = JSON.stringify(options);
  if (!timeFormats.has(key)) timeFormats.set(key, new Intl.DateTimeFormat("en-GB", options));
  return timeFormats.get(key).format(new Date(time));
}

/** A `step` of under a minute adds the seconds. */
export function formatTime(time, step = 60) {
  const day = { weekday: "short", day: "numeric", month: "short", year: "numeric" };
  const seconds = step < 60 ? { second: "2-digit", fractionalSecondDigits: step < 1 ? 1 : undefined } : {};
  return formatParts(time, { ...day, ...CLOCK, ...seconds, timeZoneName: "short" });
}

/** As short as an axis of `spanMs` allows. */
export function formatTick(time, spanMs) {
  if (spanMs < HOUR_MS / 2) return formatParts(time, { ...CLOCK, second: "2-digit" });
  if (spanMs < 12 * HOUR_MS) return formatParts(time, CLOCK);
  if (spanMs < 7 * 24 * HOUR_MS) return formatParts(time, { weekday: "short", ...CLOCK });
  return formatParts(time, { day: "numeric", month: "short", year: spanMs > 300 * 24 * HOUR_MS ? "numeric" : undefined });
}
