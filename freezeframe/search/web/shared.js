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

export const SIGNAL_NAMES = { vision: "Picture", subtitles: "Subtitles", speech: "Speech", ocr: "On screen" };

export const pluralize = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// For news that outlives the player. An empty text hides it.
export function notify(text, failed = false) {
  Object.assign($("#notice"), { textContent: text, hidden: !text, className: failed ? "error" : "" });
}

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

// It goes through memory, since a link's download tells nobody if it fails, and any navigation can cancel it.
export async function download(path) {
  const response = await request(path);
  const [, name] = response.headers.get("Content-Disposition").match(/filename\*?=(?:utf-8'')?"?([^"]+)/);
  const isEncoded = response.headers.get("Content-Disposition").includes("filename*=");
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: isEncoded ? decodeURIComponent(name) : name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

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

export const formatScore = ({ score }) => score.toFixed(3).replace("-0.000", "0.000");
