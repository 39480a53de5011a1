// Draws a frame on a canvas: lanes, agents, their trails and paths, and conflicts.

import { formatNumber, formatPercent } from "./format.js";

const LANE_METRES = 3.6;
const MIN_LABEL_DISTANCE_PIXELS = 40;

export function drawScene(canvas, viewport, { frame, selected, factors, conflicts }, lanes, trails) {
  const { scale, width, height, project } = viewport;
  const [context, style, colours, labelBoxes] = [canvas.getContext("2d"), getComputedStyle(canvas), {}, []];
  const getColour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
  const projectPath = (path) => path.x.map((x, index) => project(x, path.y[index]));

  function strokeLine(points, colour, lineWidth, globalAlpha = 1, dashes = []) {
    Object.assign(context, { strokeStyle: getColour(colour), lineWidth, globalAlpha, lineJoin: "round" });
    context.setLineDash(dashes);
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }

  function fillCircle(point, radius, colour, globalAlpha) {
    Object.assign(context, { fillStyle: getColour(colour), globalAlpha });
    context.beginPath();
    context.arc(...point, radius, 0, 2 * Math.PI);
    context.fill();
  }

  /** A label moves up until it overlaps no earlier one. */
  function drawLabel(text, [pointX, pointY], colour) {
    const textWidth = Math.min(200, context.measureText(text).width);
    const x = pointX + textWidth + 14 > width ? pointX - textWidth - 11 : pointX + 11;
    let y = pointY - 9;
    while (labelBoxes.some((box) => Math.abs(box.y - y) < 14 && x < box.right && box.x < x + textWidth)) y -= 7;
    labelBoxes.push({ x, y, right: x + textWidth });
    Object.assign(context, { fillStyle: getColour(colour), strokeStyle: getColour("card"), lineWidth: 4, globalAlpha: 1 });
    context.strokeText(text, x, y, textWidth);
    context.fillText(text, x, y, textWidth);
  }

  function drawGround() {
    const metres = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(50 / scale))).find((length) => length * scale >= 50);
    const [left, top] = project(Math.round(viewport.x / metres) * metres, Math.round(viewport.y / metres) * metres);
    const [gap, laneWidth, lines] = [metres * scale, Math.max(2, LANE_METRES * scale), lanes.map(projectPath)];
    for (let x = left % gap; x < width; x += gap) strokeLine([[x, 0], [x, height]], "line", 1, 0.6);
    for (let y = top % gap; y < height; y += gap) strokeLine([[0, y], [width, y]], "line", 1, 0.6);
    for (const line of lines) strokeLine(line, "road", laneWidth);
    for (const line of lines) strokeLine(line, "card", 1, 0.8, [5, 7]);
    lanes.forEach(({ lane }, index) => factors.some((factor) => factor.lane === lane) && strokeLine(lines[index], "second", laneWidth, 0.18));
    strokeLine([[14, height - 12], [14 + gap, height - 12]], "muted", 2);
    drawLabel(`${formatNumber(metres)} m`, [3, height - 10], "muted");
  }

  function drawPaths({ entity, x, y, modes }) {
    const [start, isSelected] = [project(x, y), entity === selected];
    const colour = isSelected ? "chosen" : "model";
    strokeLine(trails.get(entity).map((point) => project(...point)), "muted", 1.5, 0.5);
    modes.forEach((mode, index) => {
      const alpha = index ? (isSelected ? 0.35 : 0.1) + 0.4 * (mode.p / (modes[0].p || 1)) ** 2 : 0.95;
      const points = [start, ...projectPath(mode)];
      strokeLine(points, colour, (index ? 1 : 2.5) + (isSelected ? 0.7 : 0), alpha);
      fillCircle(points.at(-1), index ? 1.7 : 3.2, colour, alpha);
    });
  }

  function drawAgent({ x, y, heading }, colour) {
    const size = Math.max(5, Math.min(10, 1.8 * scale));
    context.save();
    context.translate(...project(x, y));
    context.rotate(-heading);
    Object.assign(context, { fillStyle: getColour(colour), strokeStyle: getColour("card"), lineWidth: 2, globalAlpha: 1 });
    context.beginPath();
    for (const [along, across] of [[1, 0], [-0.8, 0.65], [-0.45, 0], [-0.8, -0.65]]) context.lineTo(along * size, across * size);
    context.closePath();
    context.stroke();
    context.fill();
    context.restore();
  }

  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `600 12px ${style.fontFamily}`;
  const getRole = ({ entity }) => (entity === selected ? "chosen" : factors.some((factor) => factor.agent === entity) ? "second" : "ink");
  const agents = frame.agents.toSorted((a, b) => (a.entity === selected) - (b.entity === selected));
  const positions = conflicts.filter((conflict) => conflict.position).map((conflict) => project(...conflict.position));
  drawGround();
  for (const position of positions) fillCircle(position, 16, "bad", 0.35);
  agents.forEach(drawPaths);
  for (const agent of agents) drawAgent(agent, getRole(agent));
  for (const agent of agents.toReversed()) if (getRole(agent) !== "ink") drawLabel(agent.entity, project(agent.x, agent.y), getRole(agent));
  for (const position of positions) drawLabel("conflict", position, "bad");
  const labelledEnds = [];
  for (const mode of agents.find(({ entity }) => entity === selected)?.modes ?? []) {
    const [x, y] = projectPath(mode).at(-1);
    if (labelledEnds.some((end) => Math.hypot(end.x - x, end.y - y) < MIN_LABEL_DISTANCE_PIXELS)) continue;
    labelledEnds.push({ x, y });
    drawLabel(formatPercent(mode.p), [x, y], "chosen");
  }
}
