// What the list of hits and the player both need. Names and queries reach the page through textContent only.

export const $ = (selector, within = document) => within.querySelector(selector);

export function formatTime(seconds) {
  const whole = Math.floor(seconds);
  const parts = [Math.floor(whole / 60) % 60, whole % 60];
  if (whole >= 3600) parts.unshift(Math.floor(whole / 3600));
  return parts.map((part, place) => String(part).padStart(place ? 2 : 1, "0")).join(":");
}

export const formatSpan = (hit) =>
  hit.picture ? "picture" : `${formatTime(hit.start)}–${formatTime(Math.ceil(hit.end))}`;

// The version identifies the content, so that no cache can answer with another file's.
export const urlOf = (route, hit, more = {}) =>
  `api/${route}/${encodeURIComponent(hit.id)}?${new URLSearchParams({ v: hit.version, ...more })}`;

// The response, or an error that says in a sentence why there is none.
export async function request(path, signal) {
  const response = await fetch(path, { signal }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `The server failed (${response.status}).`);
}

export const getJson = async (path, signal) => (await request(path, signal)).json();

// An img or a video element is not told why its URL failed, so the server is asked again.
export async function causeOfFailure(path) {
  const controller = new AbortController();
  try {
    await request(path, controller.signal);
    return "This browser cannot show it.";
  } catch (error) {
    return error.message;
  } finally {
    controller.abort();
  }
}
