// The address is the page's whole state: ?q= or ?like=&t= is the search, and &play=&at= the open hit.
// Names and queries reach the page through textContent only.
"use strict";

const $ = (selector, within = document) => within.querySelector(selector);
const [form, box, status, list, dialog] = ["form", "input", "#status", "#hits", "dialog"].map((name) => $(name));
const [video, picture] = [$("video"), $("dialog > img")];
let hits = [];
let searched = null;
let request = null;
let playing = null;

const address = () => new URLSearchParams(location.search);
const likeQuery = (hit) => new URLSearchParams({ like: hit.id, t: hit.best });
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

function clock(seconds) {
  const whole = Math.floor(seconds);
  const parts = [Math.floor(whole / 60) % 60, whole % 60];
  if (whole >= 3600) parts.unshift(Math.floor(whole / 3600));
  return parts.map((part, place) => String(part).padStart(place ? 2 : 1, "0")).join(":");
}

const span = (hit) => (hit.picture ? "picture" : `${clock(hit.start)}–${clock(Math.ceil(hit.end))}`);

function tell(text, kind = "") {
  status.textContent = text;
  status.className = kind;
}

async function ask(path) {
  request?.abort();
  request = new AbortController();
  const response = await fetch(path, { signal: request.signal }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is it still running?");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `The server failed (${response.status}).`);
}

function go(query) {
  history.pushState(null, "", `?${query}`);
  show();
}

function card(hit, number) {
  const item = $("template").content.cloneNode(true);
  $("img", item).src = `api/thumbnail/${hit.id}?t=${hit.best}`;
  $(".time", item).textContent = span(hit);
  $(".name", item).textContent = $(".name", item).title = hit.path;
  $(".score", item).textContent = hit.score.toFixed(3);
  $(".hit", item).setAttribute("aria-label", `Play ${hit.path}, ${span(hit)}`);
  $(".hit", item).onclick = () => play(number);
  $(".like", item).href = `?${likeQuery(hit)}`;
  return item;
}

async function show() {
  const query = address();
  const [wanted, at] = [query.get("play"), Number(query.get("at"))];
  query.delete("play");
  query.delete("at");
  const [text, like] = [query.get("q")?.trim(), query.get("like")];
  box.value = text ?? "";
  document.title = text ? `${text} – freezeframe` : "freezeframe";
  if (String(query) !== searched) {
    list.setAttribute("aria-busy", "true");
    try {
      if (text || like) {
        hits = await ask(`api/search?${query}`);
        if (hits.length) tell(`${counted(hits.length, "moment")} ${like ? "like the one you chose" : `for “${text}”`}`);
        else tell("Nothing else is in this library.", "empty");
      } else {
        const info = await ask("api/info");
        hits = [];
        tell(`Search ${counted(info.files, "file")} in ${info.library} by describing what you want to see.`, "empty");
      }
      searched = String(query);
    } catch (error) {
      if (error.name === "AbortError") return;
      [hits, searched] = [[], null];
      tell(error.message, "error");
    }
    list.replaceChildren(...hits.map(card));
    list.setAttribute("aria-busy", "false");
  }
  const number = hits.findIndex((hit) => hit.id === wanted && hit.start <= at && at <= hit.end);
  if (number >= 0) play(number);
  else dialog.close();
}

function play(number) {
  const hit = (playing = hits[number]);
  const query = address();
  query.set("play", hit.id);
  query.set("at", hit.best);
  history.replaceState(null, "", `?${query}`);
  $("#title").textContent = hit.path;
  $("#note").textContent = `${span(hit)} · score ${hit.score.toFixed(3)}`;
  [video.hidden, picture.hidden] = [hit.picture, !hit.picture];
  if (!dialog.open) dialog.showModal();
  if (hit.picture) {
    picture.src = `api/thumbnail/${hit.id}?side=1080`;
    return;
  }
  const preview = () => {
    $("#note").textContent = `This browser cannot play the file, so here is a silent preview from ${clock(hit.start)}.`;
    video.onerror = () => ($("#note").textContent = "This file cannot be read. It may have been moved or deleted.");
    video.onloadedmetadata = () => video.play().catch(() => {});
    video.src = `api/preview/${hit.id}?t=${hit.start}`;
  };
  video.onerror = preview;
  video.onloadedmetadata = () => {
    if (!video.videoWidth) return preview(); // It can play the sound alone.
    video.currentTime = hit.start;
    video.play().catch(() => {}); // A link that was just opened may not start by itself.
  };
  video.src = `api/media/${hit.id}`;
}

dialog.onclose = () => {
  if (dialog.open) return;
  video.onerror = null;
  video.removeAttribute("src");
  video.load();
  const query = address();
  query.delete("play");
  query.delete("at");
  history.replaceState(null, "", `?${query}`);
};
dialog.onclick = (event) => event.target === dialog && dialog.close();
$("#close").onclick = () => dialog.close();
$("#like").onclick = () => go(likeQuery(playing));

form.onsubmit = (event) => {
  event.preventDefault();
  go(new URLSearchParams({ q: box.value }));
};

document.onkeydown = (event) => {
  if (dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const cards = [...list.querySelectorAll(".hit")];
  const at = cards.indexOf(document.activeElement);
  const columns = getComputedStyle(list).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (event.key === "/" && event.target !== box) box.select();
  else if (event.key === "ArrowDown" && event.target === box) cards[0]?.focus();
  else if (at >= 0 && step) (cards[at + step] ?? (event.key === "ArrowUp" ? box : cards[at])).focus();
  else return;
  event.preventDefault();
};

window.onpopstate = show;
show();
