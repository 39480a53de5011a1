// The map of a scene, and its pointer, wheel and keyboard controls.

import { createCamera } from "./camera.js";
import { html } from "./dom.js";
import { drawScene } from "./scene_drawing.js";

const TRAIL_FRAMES = 20;
const MAX_TRAIL_GAP_MS = 5000;
const [PICK_RADIUS_PIXELS, MIN_DRAG_PIXELS, KEY_PAN_PIXELS] = [28, 5, 40];
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const ZOOM_KEYS = { "+": Math.SQRT2, "=": Math.SQRT2, "-": Math.SQRT1_2 };

export function createSceneMap(onSelect) {
  const label = "Agents and their predicted paths. The arrow keys pan, and plus and minus zoom.";
  const [canvas, camera] = [html("canvas", { role: "img", tabindex: 0, "aria-label": label }), createCamera()];
  let lanes = [];
  let trails = new Map();
  let state;
  let viewport;
  let followedAgent;
  let drag;

  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!state || !width) return;
    const pixels = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
    if (canvas.width !== pixels.width || canvas.height !== pixels.height) Object.assign(canvas, pixels);
    viewport = camera.getViewport(width, height, followedAgent);
    drawScene(canvas, viewport, state, lanes, trails);
  }

  function show(nextState) {
    const { frame, selected, isFollowed } = nextState;
    const elapsedMs = Date.parse(frame.time) - Date.parse(state?.frame.time);
    const earlierTrails = elapsedMs >= 0 && elapsedMs < MAX_TRAIL_GAP_MS ? trails : new Map();
    const extendTrail = (trail, point) => (elapsedMs === 0 && trail.length ? trail : [...trail.slice(1 - TRAIL_FRAMES), point]);
    trails = new Map(frame.agents.map(({ entity, x, y }) => [entity, extendTrail(earlierTrails.get(entity) ?? [], [x, y])]));
    // While a followed agent has no position, the camera stays at its last one.
    followedAgent = isFollowed && (frame.agents.find(({ entity }) => entity === selected) ?? followedAgent);
    camera.fitAgents(frame.agents, elapsedMs !== 0);
    state = nextState;
    draw();
  }

  function selectNearest({ offsetX, offsetY }) {
    const getDistance = ({ x, y }) => Math.hypot(viewport.project(x, y)[0] - offsetX, viewport.project(x, y)[1] - offsetY);
    const [nearest] = state.frame.agents.toSorted((a, b) => getDistance(a) - getDistance(b));
    onSelect(getDistance(nearest) < PICK_RADIUS_PIXELS ? nearest.entity : "");
  }

  canvas.onpointerdown = ({ pointerId, clientX, clientY }) => {
    canvas.setPointerCapture(pointerId);
    drag = { x: clientX, y: clientY, distance: 0 };
  };
  canvas.onpointermove = ({ clientX: x, clientY: y }) => {
    if (!drag) return;
    camera.panBy(x - drag.x, y - drag.y);
    drag = { x, y, distance: drag.distance + Math.hypot(x - drag.x, y - drag.y) };
    draw();
  };
  canvas.onpointerup = (event) => drag?.distance < MIN_DRAG_PIXELS && selectNearest(event);
  canvas.onlostpointercapture = () => (drag = undefined);
  canvas.onwheel = (event) => {
    event.preventDefault();
    camera.zoomBy(event.deltaY < 0 ? 1.2 : 1 / 1.2, event.offsetX - viewport.width / 2, event.offsetY - viewport.height / 2);
    draw();
  };
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in PAN_KEYS) camera.panBy(...PAN_KEYS[event.key].map((sign) => sign * KEY_PAN_PIXELS));
    else if (event.key in ZOOM_KEYS) camera.zoomBy(ZOOM_KEYS[event.key]);
    else return;
    event.preventDefault();
    draw();
  };
  new ResizeObserver(draw).observe(canvas);

  const createButton = (text, name, act) => html("button", { "aria-label": name, onclick: () => (act(), draw()) }, text);
  const buttons = [
    createButton("+", "Zoom in", () => camera.zoomBy(Math.SQRT2)),
    createButton("−", "Zoom out", () => camera.zoomBy(Math.SQRT1_2)),
    createButton("□", "Show the whole scene", camera.reset),
  ];
  return { element: html("div.map", {}, canvas, html("div.zoom", {}, buttons)), show, setLanes: (nextLanes) => (lanes = nextLanes) };
}
