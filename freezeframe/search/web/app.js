// The URL is the page's whole state: ?q= or ?like=&t= is the search, with any filters, and &play=&at= the open hit.

import * as player from "./player.js";
import { $, causeOfFailure, formatSpan, formatTime, getJson, urlOf } from "./shared.js";

const FILTERS = ["folder", "since", "until", "min_score"];
const form = $("#search");
const box = form.elements.q;
const status = $("#status");
const list = $("#hits");
const chosen = $("#chosen");
let hits = [];
let listed = null; // The search that produced `hits`.
let summary = ["", ""];
let controller = null;

const urlParams = () => new URLSearchParams(location.search);
const pluralize = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

function searchInUrl() {
  const query = urlParams();
  query.delete("play");
  query.delete("at");
  return query;
}

function withFilters(search) {
  const query = new URLSearchParams(search);
  for (const name of FILTERS) if (form.elements[name].value) query.set(name, form.elements[name].value);
  return query;
}

const likeQuery = (hit) => withFilters({ like: hit.id, t: hit.best });

function setStatus(text, kind = "") {
  status.textContent = text;
  status.className = kind;
}

// Back returns to the same place in the list.
const rememberScroll = () => history.replaceState({ ...history.state, scrolled: scrollY }, "");

function navigate(query, state = {}) {
  rememberScroll();
  if (String(query) === String(urlParams())) history.replaceState(state, "");
  else history.pushState(state, "", `?${query}`);
  render();
}

function search(query) {
  listed = null; // The index may have changed, so even the same query is sent again.
  navigate(query);
}

function play(hit) {
  const query = searchInUrl();
  query.set("play", hit.id);
  query.set("at", hit.best);
  navigate(query, { openedFromList: true });
}

function leavePlayer() {
  if (history.state?.openedFromList) history.back();
  else history.replaceState(history.state, "", `?${searchInUrl()}`);
}

function makeCard(hit) {
  const item = $("template").content.firstElementChild.cloneNode(true);
  const cut = hit.path.lastIndexOf("/");
  const thumbnail = urlOf("thumbnail", hit, { t: hit.best });
  $("img", item).onerror = async (event) => {
    event.target.hidden = true;
    $(".fault", item).textContent = await causeOfFailure(thumbnail);
  };
  $("img", item).src = thumbnail;
  $(".time", item).textContent = formatSpan(hit);
  $(".name", item).textContent = hit.path.slice(cut + 1);
  $(".folder", item).textContent = hit.path.slice(0, cut + 1);
  $(".score", item).textContent = hit.score.toFixed(3);
  $(".hit", item).setAttribute("aria-label", `Play ${hit.path}, ${formatSpan(hit)}`);
  $(".hit", item).onclick = () => play(hit);
  $(".like", item).href = `?${likeQuery(hit)}`;
  return item;
}

// A URL may give a year or a month, which a date field cannot hold.
function wholeDay(name, value) {
  const [, year, month] = value.match(/^(\d{4})(?:-(\d\d?))?$/) ?? [];
  if (!year || form.elements[name].type !== "date") return value;
  const day = name === "since" ? Date.UTC(year, (month ?? 1) - 1, 1) : Date.UTC(year, month ?? 12, 0);
  return new Date(day).toISOString().slice(0, 10);
}

function fillForm(query, folders) {
  const select = form.elements.folder;
  const names = new Set(folders ?? [...select.options].map((option) => option.value));
  names.add(query.get("folder") ?? "").delete("");
  select.replaceChildren(select.options[0], ...[...names].map((name) => new Option(name, name)));
  for (const name of FILTERS) {
    const value = wholeDay(name, query.get(name) ?? "");
    if (form.elements[name].value !== value) form.elements[name].value = value; // Setting it would move the caret.
  }
  const active = FILTERS.filter((name) => query.get(name)).length;
  $("summary").textContent = active ? `Filters (${active})` : "Filters";
}

// Returns the hits, the status message with its CSS class, and for a search by example, the URL of its thumbnail.
async function find(query, signal) {
  const text = query.get("q")?.trim();
  const like = query.get("like");
  const info = await getJson("api/info", signal);
  fillForm(query, info.folders);
  if (!text && !like) {
    const invitation = `Search ${pluralize(info.files, "file")} in ${info.library} by describing what you want to see.`;
    return { found: [], message: [invitation, "empty"] };
  }
  const found = await getJson(`api/search?${query}`, signal);
  if (!found.length) {
    const filtered = FILTERS.some((name) => query.get(name));
    const reason = filtered ? "Nothing matches these filters." : "Nothing else is in this library.";
    return { found, message: [reason, "empty"] };
  }
  const moments = pluralize(found.length, "moment");
  if (!like) return { found, message: [`${moments} for “${text}”`] };
  // A search by example still works when its file is gone, but there is then no thumbnail to show.
  const file = await getJson(`api/file/${encodeURIComponent(like)}`, signal).catch(() => null);
  if (!file) return { found, message: [`${moments} like the one you chose`] };
  const t = Number(query.get("t"));
  const message = [`${moments} like the one you chose: ${file.path}${file.picture ? "" : ` at ${formatTime(t)}`}`];
  return { found, message, picture: urlOf("thumbnail", { id: like, version: file.version }, { t }) };
}

async function render() {
  controller?.abort(); // A pending search is for a URL that the user has left.
  controller = new AbortController();
  const { signal } = controller;
  const query = searchInUrl();
  const text = query.get("q")?.trim() ?? "";
  box.value = text;
  fillForm(query);
  document.title = text ? `${text} – freezeframe` : "freezeframe";
  if (String(query) !== listed) {
    player.close();
    list.setAttribute("aria-busy", "true");
    list.inert = true;
    const result = await find(query, signal).catch((error) => ({ found: [], message: [error.message, "error"] }));
    if (signal.aborted) return;
    hits = result.found;
    summary = result.message;
    listed = summary[1] === "error" ? null : String(query);
    chosen.hidden = !result.picture;
    if (result.picture) chosen.src = result.picture;
    list.replaceChildren(...hits.map(makeCard));
    scrollTo(0, history.state?.scrolled ?? 0);
  }
  list.setAttribute("aria-busy", "false");
  list.inert = false;
  setStatus(...summary);
  showPlayer();
}

function showPlayer() {
  const wanted = urlParams().get("play");
  const at = Number(urlParams().get("at"));
  const own = hits.filter((hit) => hit.id === wanted);
  const hit = own.find((one) => one.best === at) ?? own.find((one) => one.start <= at && at <= one.end);
  if (hit) return player.open(hit);
  player.close();
  if (wanted && listed !== null) {
    const notice = "The moment in this link is no longer among the hits. Its file may have changed, moved or gone.";
    setStatus(notice, "notice");
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  search(withFilters({ q: box.value }));
};

function applyFilters() {
  const query = searchInUrl();
  for (const name of FILTERS) query.delete(name);
  if (box.value.trim() && !query.has("like")) query.set("q", box.value);
  search(withFilters(query));
}

// A date field fires `change` from the first digit of its year, so years that start with 0 are ignored.
$("#filters").onchange = ({ target }) => {
  const isBeingTyped = target.type === "date" && target.value.startsWith("0");
  if (!isBeingTyped) applyFilters();
};
$("#clear").onclick = () => {
  for (const name of FILTERS) form.elements[name].value = "";
  applyFilters();
};

document.onkeydown = (event) => {
  if (player.isOpen() || event.ctrlKey || event.metaKey || event.altKey || $("#filters").contains(event.target)) return;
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

player.listen({ onClose: leavePlayer, onLike: (hit) => search(likeQuery(hit)) });
history.scrollRestoration = "manual"; // The browser would restore it before the hits are there.
window.onpagehide = rememberScroll;
window.onpopstate = render;
$("#filters").open = FILTERS.some((name) => urlParams().get(name));
render();
