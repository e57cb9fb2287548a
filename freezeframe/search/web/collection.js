// The moments that the user has collected for an editor. The browser keeps them, for each library.

import { $, download, element, formatSpan, notify, pluralize } from "./shared.js";

const panel = $("#collection");
let storageKey = "";

const read = () => JSON.parse(localStorage.getItem(storageKey) ?? "[]");

function write(clips) {
  localStorage.setItem(storageKey, JSON.stringify(clips));
  render();
}

function render() {
  const clips = read();
  panel.hidden = !clips.length;
  $("summary", panel).textContent = `${pluralize(clips.length, "moment")} collected`;
  const items = clips.map((clip, number) => {
    const onclick = () => write(read().filter((_, other) => other !== number));
    const remove = element("button", { className: "plain", ariaLabel: `Remove ${clip.path}`, onclick }, "×");
    return element("li", {}, `${clip.path}, ${formatSpan(clip)}`, remove);
  });
  $("ol", panel).replaceChildren(...items);
}

export function open(library) {
  storageKey = `collected in ${library}`;
  render();
}

// Returns what to tell the user.
export function add({ version, path, start, end }) {
  const others = read().filter((clip) => clip.version !== version || clip.start !== start || clip.end !== end);
  write([...others, { version, path, start, end }]);
  return `${pluralize(others.length + 1, "moment")} collected`;
}

for (const button of panel.querySelectorAll("[data-format]")) {
  button.onclick = () => {
    const query = new URLSearchParams(read().map(({ version, start, end }) => ["clip", `${version},${start},${end}`]));
    notify("");
    download(`api/timeline/${button.dataset.format}?${query}`).catch((error) => notify(error.message, true));
  };
}
$("#empty").onclick = () => write([]);
window.addEventListener("storage", render); // Another tab has changed it.
