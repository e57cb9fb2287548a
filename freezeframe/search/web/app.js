// The address is the page's whole state: ?q= or ?like=&t= is the search, with any filters, and &play=&at= the open hit.

import * as player from "./player.js";
import { $, addressOf, ask, causeOfFailure, clock, span } from "./shared.js";

const FILTERS = ["folder", "since", "until", "min_score"];
const form = $("#search");
const box = form.elements.q;
const status = $("#status");
const list = $("#hits");
const chosen = $("#chosen");
let hits = [];
let listed = null; // The search that `hits` are of.
let summary = ["", ""];
let asking = null;

const address = () => new URLSearchParams(location.search);
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

function searchInAddress() {
  const query = address();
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

function tell(text, kind = "") {
  status.textContent = text;
  status.className = kind;
}

// Back returns to the same place in the list.
const rememberScroll = () => history.replaceState({ ...history.state, scrolled: scrollY }, "");

function go(query, state = {}) {
  rememberScroll();
  if (String(query) === String(address())) history.replaceState(state, "");
  else history.pushState(state, "", `?${query}`);
  show();
}

function search(query) {
  listed = null; // The same words may find other hits by now.
  go(query);
}

function play(hit) {
  const query = searchInAddress();
  query.set("play", hit.id);
  query.set("at", hit.best);
  go(query, { openedFromList: true });
}

function leavePlayer() {
  if (history.state?.openedFromList) history.back();
  else history.replaceState(history.state, "", `?${searchInAddress()}`);
}

function card(hit) {
  const item = $("template").content.firstElementChild.cloneNode(true);
  const cut = hit.path.lastIndexOf("/");
  const thumbnail = addressOf("thumbnail", hit, { t: hit.best });
  $("img", item).onerror = async (event) => {
    event.target.hidden = true;
    $(".fault", item).textContent = await causeOfFailure(thumbnail);
  };
  $("img", item).src = thumbnail;
  $(".time", item).textContent = span(hit);
  $(".name", item).textContent = hit.path.slice(cut + 1);
  $(".folder", item).textContent = hit.path.slice(0, cut + 1);
  $(".score", item).textContent = hit.score.toFixed(3);
  $(".hit", item).setAttribute("aria-label", `Play ${hit.path}, ${span(hit)}`);
  $(".hit", item).onclick = () => play(hit);
  $(".like", item).href = `?${likeQuery(hit)}`;
  return item;
}

// An address may give a year or a month, which a date field cannot hold.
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

// The hits, the sentence that goes above them with its kind, and the address of a picture of what they are like.
async function find(query, signal) {
  const text = query.get("q")?.trim();
  const like = query.get("like");
  const info = await ask("api/info", signal);
  fillForm(query, info.folders);
  if (!text && !like) {
    const invitation = `Search ${counted(info.files, "file")} in ${info.library} by describing what you want to see.`;
    return { found: [], sentence: [invitation, "empty"] };
  }
  const found = await ask(`api/search?${query}`, signal);
  if (!found.length) {
    const filtered = FILTERS.some((name) => query.get(name));
    return { found, sentence: [filtered ? "Nothing matches these filters." : "Nothing else is in this library.", "empty"] };
  }
  const moments = counted(found.length, "moment");
  if (!like) return { found, sentence: [`${moments} for “${text}”`] };
  // The index can find the like of a file that is no longer there to be shown.
  const file = await ask(`api/file/${encodeURIComponent(like)}`, signal).catch(() => null);
  if (!file) return { found, sentence: [`${moments} like the one you chose`] };
  const t = Number(query.get("t"));
  const sentence = [`${moments} like the one you chose: ${file.path}${file.picture ? "" : ` at ${clock(t)}`}`];
  return { found, sentence, picture: addressOf("thumbnail", { id: like, version: file.version }, { t }) };
}

async function show() {
  asking?.abort(); // Its hits are for an address that has been left.
  const { signal } = (asking = new AbortController());
  const query = searchInAddress();
  const text = query.get("q")?.trim() ?? "";
  box.value = text;
  fillForm(query);
  document.title = text ? `${text} – freezeframe` : "freezeframe";
  if (String(query) !== listed) {
    player.close();
    list.setAttribute("aria-busy", "true");
    list.inert = true;
    const result = await find(query, signal).catch((error) => ({ found: [], sentence: [error.message, "error"] }));
    if (signal.aborted) return;
    hits = result.found;
    summary = result.sentence;
    listed = summary[1] === "error" ? null : String(query);
    chosen.hidden = !result.picture;
    if (result.picture) chosen.src = result.picture;
    list.replaceChildren(...hits.map(card));
    scrollTo(0, history.state?.scrolled ?? 0);
  }
  list.setAttribute("aria-busy", "false");
  list.inert = false;
  tell(...summary);
  showPlayer();
}

function showPlayer() {
  const wanted = address().get("play");
  const at = Number(address().get("at"));
  const own = hits.filter((hit) => hit.id === wanted);
  const hit = own.find((one) => one.best === at) ?? own.find((one) => one.start <= at && at <= one.end);
  if (hit) return player.open(hit);
  player.close();
  if (wanted && listed !== null) {
    tell("The moment in this link is no longer among the hits. Its file may have changed, moved or gone.", "notice");
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  search(withFilters({ q: box.value }));
};

function applyFilters() {
  const query = searchInAddress();
  for (const name of FILTERS) query.delete(name);
  if (box.value.trim() && !query.has("like")) query.set("q", box.value);
  search(withFilters(query));
}

// A date is complete, as far as the browser can tell, from the first digit of its year.
$("#filters").onchange = ({ target }) => (target.type === "date" && target.value.startsWith("0")) || applyFilters();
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
window.onpopstate = show;
$("#filters").open = FILTERS.some((name) => address().get(name));
show();
