// The dialog that plays one hit.

import { $, causeOfFailure, formatSpan, formatTime, getJson, request, urlOf } from "./shared.js";

const PREVIEW_SECONDS = 20;
const DOUBLE_CLICK_MS = 700;
const dialog = $("dialog");
const video = $("video");
const picture = $("dialog > img");
const note = $("#note");
const saveButton = $("#save");
let playing = null;
let openedAt = 0;

export const isOpen = () => dialog.open;

function setNote(text, failed = false) {
  note.textContent = text;
  note.className = failed ? "error" : "";
}

function unload() {
  video.onerror = video.onloadedmetadata = picture.onerror = null;
  video.removeAttribute("src");
  video.load();
  picture.removeAttribute("src");
}

function fail(hit, cause) {
  if (playing !== hit) return;
  unload();
  video.hidden = picture.hidden = saveButton.disabled = true;
  setNote(cause, true);
}

// The browser may block autoplay on a page that was just opened from a link.
const start = () => video.play().catch(() => {});

function playPreview(hit) {
  const end = Math.max(hit.end, hit.start + PREVIEW_SECONDS);
  const url = urlOf("preview", hit, { t: hit.start, end });
  setNote(`This browser cannot play the file from that moment, so here is a preview from ${formatTime(hit.start)}.`);
  video.onerror = async () => fail(hit, await causeOfFailure(url));
  video.onloadedmetadata = start;
  video.src = url;
}

function playOriginal(hit) {
  video.onerror = () => playPreview(hit);
  video.onloadedmetadata = () => {
    if (!video.videoWidth) return playPreview(hit); // The browser can decode only the audio.
    video.currentTime = hit.start;
    start();
  };
  video.src = urlOf("media", hit);
}

export async function open(hit) {
  if (playing === hit) return;
  unload();
  playing = hit;
  $("#title").textContent = hit.path;
  setNote([formatSpan(hit), hit.date, `score ${hit.score.toFixed(3)}`].filter(Boolean).join(" · "));
  video.hidden = hit.picture;
  picture.hidden = !hit.picture;
  saveButton.textContent = hit.picture ? "Save picture" : "Save clip";
  saveButton.disabled = false;
  if (!dialog.open) dialog.showModal();
  openedAt = performance.now();
  // Asking first means that a file which has changed or gone is never played, not even from the cache.
  const file = await getJson(urlOf("file", hit)).catch((error) => fail(hit, error.message));
  if (playing !== hit || !file) return;
  if (hit.picture) {
    const url = urlOf("thumbnail", hit, { side: 1080 });
    picture.onerror = async () => fail(hit, await causeOfFailure(url));
    picture.src = url;
  } else if (file.plain) playOriginal(hit);
  else playPreview(hit);
}

export function close() {
  playing = null;
  unload();
  dialog.close();
}

async function save(hit) {
  const label = saveButton.textContent;
  saveButton.disabled = true;
  saveButton.textContent = "Saving…";
  const url = urlOf("clip", hit, hit.picture ? {} : { t: hit.start, end: hit.end });
  const controller = new AbortController();
  try {
    await request(url, controller.signal); // The server keeps the clip, so the download itself starts at once.
    controller.abort();
    Object.assign(document.createElement("a"), { href: url, download: "" }).click();
  } catch (error) {
    if (playing === hit) setNote(error.message, true);
  }
  if (playing !== hit) return;
  saveButton.disabled = false;
  saveButton.textContent = label;
}

// `onClose` is called when the user closes the player, and `onLike` with the hit that they want more like.
export function listen({ onClose, onLike }) {
  // The second click of a double click on a hit lands on whatever the dialog has just put there.
  const ignoreSecondClick = (event) => {
    if (event.detail < 2 || performance.now() - openedAt > DOUBLE_CLICK_MS) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  for (const name of ["click", "dblclick"]) dialog.addEventListener(name, ignoreSecondClick, true);
  dialog.addEventListener("click", (event) => {
    if (event.target === dialog) dialog.close(); // The click was on the backdrop.
  });
  dialog.onclose = () => {
    if (dialog.open || !playing) return;
    close();
    onClose();
  };
  $("#close").onclick = () => dialog.close();
  $("#like").onclick = () => onLike(playing);
  saveButton.onclick = () => save(playing);
}
