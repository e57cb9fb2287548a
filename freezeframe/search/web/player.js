// The dialog that plays one hit.

import * as collection from "./collection.js";
import * as moment from "./moment.js";
import { $, causeOfFailure, download, formatScore, formatSpan, formatTime, getJson, notify, urlOf } from "./shared.js";
import * as transcript from "./transcript.js";

const PREVIEW_SECONDS = 20;
const LONGEST_PREVIEW_SECONDS = 600;
const DOUBLE_CLICK_MS = 700;
const dialog = $("dialog");
const video = $("video");
const picture = $("dialog > img");
const note = $("#note");
const saveButton = $("#save");
let playing = null;
let previewStart = null; // The time in the file at which the preview begins, if one is playing.
let openedAt = 0;

export const isOpen = () => dialog.open;

function setNote(text, failed = false) {
  note.textContent = text;
  note.className = failed ? "error" : "";
}

function unload() {
  video.onerror = video.onloadedmetadata = video.onended = picture.onerror = previewStart = null;
  transcript.clear();
  video.removeAttribute("src");
  video.load();
  picture.removeAttribute("src");
}

function fail(hit, cause) {
  if (playing !== hit) return;
  unload();
  video.hidden = picture.hidden = $("#moment").hidden = $("#collect").hidden = saveButton.disabled = true;
  setNote(cause, true);
}

// The browser may block autoplay on a page that was just opened from a link.
const start = () => video.play().catch(() => {});

const now = () => (previewStart ?? 0) + video.currentTime;

function follow(time) {
  moment.follow(time);
  transcript.follow(time);
}

function seek(time) {
  follow(time); // A preview takes a while to start.
  if (previewStart === null) video.currentTime = time;
  else playPreview(playing, time);
}

function playPreview(hit, from = moment.span().start) {
  const end = from + Math.min(Math.max(hit.end - from, PREVIEW_SECONDS), LONGEST_PREVIEW_SECONDS);
  const url = urlOf("preview", hit, { t: from, end });
  previewStart = from;
  setNote(`This browser cannot play the file as it is, so here is a preview from ${formatTime(from)}.`);
  video.onerror = async () => fail(hit, await causeOfFailure(url));
  video.onloadedmetadata = start;
  video.onended = () => end < moment.duration() && playPreview(hit, end);
  video.src = url;
}

function playOriginal(hit) {
  video.onerror = () => playPreview(hit);
  video.onloadedmetadata = () => {
    if (!video.videoWidth) return playPreview(hit); // The browser can decode only the audio.
    video.currentTime = moment.span().start;
    start();
  };
  video.src = urlOf("media", hit);
}

const describe = (hit) =>
  [formatSpan(hit), hit.date, hit.score !== undefined && `score ${formatScore(hit)}`].filter(Boolean).join(" · ");

// `others` are all the hits in its file, and `span` has the ends that the user gave it.
export async function open(hit, others, span) {
  if (playing === hit) return;
  unload();
  playing = hit;
  $("#title").textContent = hit.path;
  setNote(describe({ ...hit, ...span }));
  video.hidden = hit.picture;
  $("#moment").hidden = $("#collect").hidden = true;
  moment.setSpan(span);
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
    return;
  }
  moment.show(file.duration, others);
  $("#moment").hidden = $("#collect").hidden = false;
  if (file.plain) playOriginal(hit);
  else playPreview(hit);
  const cues = await getJson(urlOf("transcript", hit)).catch(() => []);
  if (playing === hit && !video.hidden) transcript.show(cues, hit, seek);
}

export function close() {
  playing = null;
  unload();
  dialog.close();
}

async function save(hit) {
  const label = saveButton.textContent;
  const { start, end } = moment.span();
  saveButton.disabled = true;
  saveButton.textContent = "Saving…";
  if (note.className) setNote(describe(hit));
  notify(`Saving from ${hit.path}…`);
  try {
    await download(urlOf("clip", hit, hit.picture ? {} : { t: start, end }));
    notify("");
  } catch (error) {
    notify(playing === hit ? "" : `Nothing was saved from ${hit.path}. ${error.message}`, true);
    if (playing === hit) setNote(error.message, true);
  }
  if (playing !== hit) return;
  saveButton.disabled = false;
  saveButton.textContent = label;
}

// `onClose` is called when the user closes the player, `onLike` with the hit that they want more like, and `onSpan`
// with a moment's new ends.
export function listen({ onClose, onLike, onSpan }) {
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
  $("#collect").onclick = () => setNote(collection.add({ ...playing, ...moment.span() }));
  video.ontimeupdate = () => follow(now());
  const onMoved = (span) => {
    setNote(describe({ ...playing, ...span }));
    onSpan(span);
  };
  moment.listen({ now, seek, onSpan: onMoved });
}
