// The URL is the page's whole state: ?q= or ?like=&t= is the search, with any filters, and &play=&from=&to= the open
// moment. Files are named by their versions, so that an address follows its content.

import * as collection from "./collection.js";
import * as player from "./player.js";
import { $, SIGNAL_NAMES, causeOfFailure, element, formatScore, formatSpan, formatTime, getJson, pluralize, urlOf } from "./shared.js";

const FILTERS = ["folder", "signals", "since", "until", "min_score"];
const MOMENT = ["play", "at", "from", "to", "copy"];
const PAGE = 24;
const MOST_HITS = 200;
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
const countAsked = () => Number(urlParams().get("k") ?? PAGE);

function searchInUrl() {
  const query = urlParams();
  for (const name of MOMENT) query.delete(name);
  return query;
}

function withFilters(search) {
  const query = new URLSearchParams(search);
  for (const name of FILTERS) if (form.elements[name].value) query.set(name, form.elements[name].value);
  return query;
}

const likeQuery = (hit) => withFilters({ like: hit.version, t: hit.best });

function setStatus(text, kind = "") {
  status.textContent = text;
  status.className = kind;
}

// Back returns to the same place in the list.
const rememberScroll = () => history.replaceState({ ...history.state, scrolled: scrollY }, "");

function navigate(query, state = {}, replace = false) {
  rememberScroll();
  if (replace || String(query) === String(urlParams())) history.replaceState(state, "", `?${query}`);
  else history.pushState(state, "", `?${query}`);
  render();
}

function search(query, state, replace) {
  listed = null; // The index may have changed, so even the same query is sent again.
  navigate(query, state, replace);
}

function play(hit) {
  const query = searchInUrl();
  query.set("play", hit.version);
  query.set("at", hit.best);
  query.set("from", hit.start);
  query.set("to", hit.end);
  if (hits.some((other) => other.version === hit.version && other.id !== hit.id)) query.set("copy", hit.id);
  navigate(query, { openedFromList: true, scrolled: scrollY });
}

function rememberSpan({ start, end }) {
  const query = urlParams();
  query.set("from", start);
  query.set("to", end);
  history.replaceState(history.state, "", `?${query}`);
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
  $(".name", item).title = hit.path;
  const [words] = hit.words;
  if (words) $(".words", item).append(element("b", {}, SIGNAL_NAMES[words.signal]), ` ${words.text}`);
  $(".folder", item).textContent = hit.path.slice(0, cut + 1);
  $(".score", item).textContent = formatScore(hit);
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

const offerFolders = ({ folders }) => $("#folders").replaceChildren(...folders.map((name) => new Option(name, name)));

function fillForm(query, info) {
  const select = form.elements.signals;
  const names = new Set(info?.signals ?? [...select.options].map((option) => option.value));
  names.add(query.get("signals") ?? "").delete("");
  select.replaceChildren(select.options[0], ...[...names].map((name) => new Option(SIGNAL_NAMES[name] ?? name, name)));
  select.parentElement.hidden = names.size < 2;
  if (info) offerFolders(info);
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
  fillForm(query, info);
  collection.open(info.library);
  if (!text && !like) {
    const invitation = `Search ${pluralize(info.files, "file")} in ${info.library} by describing what you want to see${info.signals.length > 1 ? ", or by words in them" : ""}.`;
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
    $("#more").hidden = hits.length < countAsked() || hits.length >= MOST_HITS;
    scrollTo(0, history.state?.scrolled ?? 0);
  }
  list.setAttribute("aria-busy", "false");
  list.inert = false;
  setStatus(...summary);
  await showPlayer(signal);
}

// The moment that the URL names, whether or not it is among the hits.
async function showPlayer(signal) {
  const query = urlParams();
  const wanted = query.get("play");
  if (!wanted || listed === null) return player.close();
  const at = Number(query.get("at"));
  const isWanted = (hit) => [hit.version, hit.id].includes(wanted);
  const copy = hits.find((hit) => isWanted(hit) && hit.id === query.get("copy")) ?? hits.find(isWanted);
  const own = hits.filter((hit) => hit.id === copy?.id);
  let hit = own.find((one) => one.best === at);
  if (!hit) {
    const file = await getJson(`api/file/${encodeURIComponent(wanted)}`, signal).catch(() => null);
    if (signal.aborted) return;
    if (!file) {
      player.close();
      return setStatus("The moment in this link is no longer in the library. Its file has changed or gone.", "notice");
    }
    hit = { ...file, best: at, start: Number(query.get("from") ?? at), end: Number(query.get("to") ?? file.duration) };
  }
  player.open(hit, own, { start: Number(query.get("from") ?? hit.start), end: Number(query.get("to") ?? hit.end) });
}

form.onsubmit = (event) => {
  event.preventDefault();
  search(withFilters({ q: box.value }));
};

// Changes to one field in a row, as when a date is typed, make one entry in the history.
function applyFilters(changed) {
  const query = searchInUrl();
  for (const name of FILTERS) query.delete(name);
  if (box.value.trim() && !query.has("like")) query.set("q", box.value);
  search(withFilters(query), { changed }, Boolean(changed) && history.state?.changed === changed);
}

// A date field fires `change` from the first digit of its year, so years that start with 0 are ignored.
$("#filters").onchange = ({ target }) => {
  const isBeingTyped = target.type === "date" && target.value.startsWith("0");
  if (!isBeingTyped) applyFilters(target.type === "date" ? target.name : "");
};
form.elements.folder.oninput = ({ target }) =>
  getJson(`api/info?${new URLSearchParams({ folder: target.value })}`).then(offerFolders, () => {});
$("#more").onclick = () => {
  const query = searchInUrl();
  query.set("k", Math.min(countAsked() + PAGE, MOST_HITS));
  search(query, { scrolled: scrollY }, true);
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
  else if (step && event.target === document.body) cards[0]?.focus();
  else if (at >= 0 && step) (cards[at + step] ?? (event.key === "ArrowUp" ? box : cards[at])).focus();
  else return;
  event.preventDefault();
};

player.listen({ onClose: leavePlayer, onLike: (hit) => search(likeQuery(hit)), onSpan: rememberSpan });
history.scrollRestoration = "manual"; // The browser would restore it before the hits are there.
window.onpagehide = window.onscrollend = rememberScroll;
window.onpopstate = render;
$("#filters").open = FILTERS.some((name) => urlParams().get(name));
render();
