// `GET /stats`, and the token that it may need. The token is kept for this tab only, and travels only in a header.

const PATIENCE = 5000;
const KEY = "tensorbroker-token";

export class Locked extends Error {
  constructor(refused) {
    super("the broker asks for its token");
    this.refused = refused;
  }
}

export function rememberToken(token) {
  sessionStorage.setItem(KEY, token.trim());
}

/** Takes `#token=…` out of the address bar, where a screenshot or a copied link would show it. */
export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return false;
  const literal = location.hash.slice(1).replace(/[+&]/g, encodeURIComponent); // A token may hold + or &.
  rememberToken(new URLSearchParams(literal).get("token"));
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

export async function fetchStats(query) {
  const token = sessionStorage.getItem(KEY);
  const headers = token ? { Authorization: `Bearer ${utf8(token)}` } : {};
  const options = { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE) };
  const response = await fetch(`stats?${new URLSearchParams(query)}`, options).catch((error) => {
    throw new Error(error.name === "TimeoutError" ? `it was silent for ${PATIENCE / 1000} s` : "the connection failed");
  });
  if (response.status === 401) throw new Locked(Boolean(token));
  if (!response.ok) {
    const body = await response.json().catch(() => ({})); // A proxy's error page may not be JSON.
    throw new Error(body.error ?? `HTTP status ${response.status}`);
  }
  return response.json();
}

/** A header holds bytes, and `fetch` throws on any other character. */
function utf8(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}
