// Which part of a scene is in view: fitted to its agents, then panned and zoomed by the user.

const [MIN_ZOOM, MAX_ZOOM] = [0.25, 64];
const PADDING_METRES = 12;

export function createCamera() {
  let bounds;
  let zoom = 1;
  let offset = { x: 0, y: 0 };
  let scale = 1;

  return {
    /** The bounds grow at once and shrink slowly, so that one stray position does not spoil them for good. */
    fitAgents(agents, shouldShrink) {
      const [xs, ys] = [agents.map((agent) => agent.x), agents.map((agent) => agent.y)];
      const current = { left: Math.min(...xs), right: Math.max(...xs), bottom: Math.min(...ys), top: Math.max(...ys) };
      const getSize = ({ left, right, bottom, top }) => right - left + top - bottom;
      if (!bounds || getSize(bounds) > 5 * (getSize(current) + 50)) bounds = { ...current };
      for (const [side, extend] of Object.entries({ left: Math.min, right: Math.max, bottom: Math.min, top: Math.max })) {
        bounds[side] = extend(current[side], bounds[side] + (shouldShrink ? 0.002 * (current[side] - bounds[side]) : 0));
      }
    },

    /** Returns the centre in metres, the pixels per metre, and `project` from metres to pixels. */
    getViewport(width, height, followedAgent) {
      const origin = (zoom > 1 && followedAgent) || { x: (bounds.left + bounds.right) / 2, y: (bounds.bottom + bounds.top) / 2 };
      const [x, y] = [origin.x + offset.x, origin.y + offset.y];
      scale = zoom * Math.min(width / (bounds.right - bounds.left + PADDING_METRES), height / (bounds.top - bounds.bottom + PADDING_METRES));
      return { x, y, scale, width, height, project: (east, north) => [width / 2 + (east - x) * scale, height / 2 - (north - y) * scale] };
    },

    panBy(xPixels, yPixels) {
      offset = { x: offset.x - xPixels / scale, y: offset.y + yPixels / scale };
    },

    /** The point at `xPixels`, `yPixels` from the centre stays where it is. */
    zoomBy(factor, xPixels = 0, yPixels = 0) {
      const ratio = Math.max(MIN_ZOOM, Math.min(MAX_ZOOM, zoom * factor)) / zoom;
      this.panBy(xPixels * (1 / ratio - 1), yPixels * (1 / ratio - 1));
      zoom *= ratio;
    },

    reset() {
      [zoom, offset] = [1, { x: 0, y: 0 }];
    },
  };
}
