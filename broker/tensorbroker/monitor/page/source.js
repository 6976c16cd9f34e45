// The broker's routes, and the token that they may need. It is kept for this tab only, and travels only in a header.

import { recall, remember } from "./memory.js";

const PATIENCE = 5000;
const OVERSIZED = [400, 413, 431, 494]; // Servers refuse a header that is too long with one of these statuses.

export class Locked extends Error {
  constructor(refused) {
    super("the broker asks for its token");
    this.refused = refused;
  }
}

export const rememberToken = (token) => remember("token", token.trim());

/** Takes `#token=…` out of the address bar, where a screenshot or a copied link would show it. */
export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return false;
  const literal = location.hash.slice(1).replace(/[+&]/g, encodeURIComponent); // A token may hold + or &.
  rememberToken(new URLSearchParams(literal).get("token"));
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

/** Parameters that are null or empty are left out. */
export async function fetchJson(route, query) {
  const address = `${route}?${new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""))}`;
  const token = recall("token");
  let response = await send(address, token);
  // A token that cannot be sent fails as a broker that is gone does. Asking without it tells the two apart.
  if (token && (response === null || OVERSIZED.includes(response.status))) response = await send(address, null);
  if (response === null) throw new Error("the connection failed");
  if (response.status === 401) throw new Locked(Boolean(token));
  if (!response.ok) {
    const body = await response.json().catch(() => ({})); // A proxy's error page may not be JSON.
    throw new Error(body.error ?? `HTTP status ${response.status}`);
  }
  return response.json();
}

/** The response, or null if the request failed outright. */
function send(address, token) {
  const headers = token ? { Authorization: `Bearer ${utf8(token)}` } : {};
  return fetch(address, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE) }).catch((error) => {
    if (error.name === "TimeoutError") throw new Error(`it was silent for ${PATIENCE / 1000} s`);
    return null;
  });
}

/** A header holds bytes, and `fetch` throws on any other character. */
const utf8 = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
