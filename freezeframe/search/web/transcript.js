// The open file's words. They follow the video, and a click on a line seeks to it.

import { $, element, formatTime } from "./shared.js";

const list = $("#transcript");
let shown = [];
let current = null;

export function clear() {
  shown = [];
  list.replaceChildren();
}

// Of several tracks, such as languages, it shows the one that matched, or else the first.
export function show(cues, hit, seek) {
  const isMatched = (cue) =>
    hit.words?.some((words) => words.signal === cue.signal && words.text.includes(cue.text) && cue.start < words.end && words.start < cue.end);
  const chosen = cues.find(isMatched) ?? cues[0];
  shown = cues.filter((cue) => cue.signal === chosen.signal && cue.track === chosen.track);
  list.replaceChildren();
  for (const cue of shown) {
    const properties = { className: isMatched(cue) ? "matched" : "", onclick: () => seek(cue.start) };
    const parts = [element("time", {}, formatTime(cue.start)), element("span", { dir: "auto" }, cue.text)];
    list.append(element("li", {}, element("button", properties, ...parts)));
  }
  follow(hit.start);
}

export function follow(time) {
  // After a seek, the video's time may be a little short of the one that was asked for.
  const line = list.children[shown.findLastIndex((cue) => cue.start <= time + 0.01)];
  if (line === current) return;
  current?.removeAttribute("aria-current");
  current = line;
  line?.setAttribute("aria-current", "true");
  if (line && !list.matches(":hover")) list.scrollTop = line.offsetTop - (list.clientHeight - line.offsetHeight) / 2;
}
