// Requests to the HTTP API, with the token of this browser tab.

const TIMEOUT_MS = 15000;
const TOKEN_KEY = "cityahead-token";

export class ApiError extends Error {
  constructor(status, { error }) {
    super(error);
    this.status = status;
  }
}

export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim());
export const dropEmpty = (values) => Object.fromEntries(Object.entries(values).filter(([, value]) => value));

/** `segments` are the parts of the path after /api/v1, unencoded. */
export async function getJson(segments, query = {}) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const url = `api/v1/${segments.map(encodeURIComponent).join("/")}?${new URLSearchParams(dropEmpty(query))}`;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  let body;
  try {
    response = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json();
  } catch {
    throw new ApiError(0, { error: "the server does not answer" });
  }
  if (!response.ok) throw new ApiError(response.status, body);
  return body;
}
