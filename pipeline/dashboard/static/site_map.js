// The sites at their coordinates, without a base map, so that it works offline.

import { buildLink } from "./address.js";
import { svg } from "./dom.js";
import { formatSigned } from "./format.js";

const [WIDTH, HEIGHT, PADDING] = [400, 280, 24];

function createProjection(sites) {
  const [latitudes, longitudes] = ["latitude", "longitude"].map((name) => sites.map((site) => site[name]));
  const [south, north, west, east] = [latitudes, longitudes].flatMap((values) => [Math.min(...values), Math.max(...values)]);
  const aspect = Math.cos((((south + north) / 2) * Math.PI) / 180);
  const scale = Math.min((WIDTH - 2 * PADDING) / ((east - west) * aspect || 1), (HEIGHT - 2 * PADDING) / (north - south || 1));
  return ({ latitude, longitude }) => [WIDTH / 2 + (longitude - (west + east) / 2) * aspect * scale, HEIGHT / 2 - (latitude - (south + north) / 2) * scale];
}

/** Every site is a dot. One of `summaries` is a link, sized by its distance from the usual. */
export function createSiteMap(sites, summaries) {
  const project = createProjection(sites);
  const sitesByEntity = new Map(sites.map((site) => [site.entity, site]));
  const maxDeviation = Math.max(...summaries.map(({ deviation }) => Math.abs(deviation))) || 1;
  const createMarker = ({ entity, deviation }) => {
    const [cx, cy] = project(sitesByEntity.get(entity));
    const circle = svg("circle", { class: deviation == null ? "baseline" : deviation > 0 ? "chosen" : "model", cx, cy, r: 5 + 9 * Math.sqrt(Math.abs(deviation) / maxDeviation) });
    return svg("a", { href: buildLink({ entity }) }, svg("title", {}, `${entity}: ${formatSigned(deviation)}`), circle);
  };
  const dots = svg("path", { class: "line baseline", d: sites.map((site) => `M${project(site)}h0`).join("") });
  const markers = summaries.filter(({ entity }) => sitesByEntity.has(entity)).map(createMarker);
  return svg("svg", { class: "sites", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "group", "aria-label": "Map" }, dots, markers);
}
