// The open file's words. They follow the video, and a click on a line seeks to it.

import { $, element, formatTime } from "./shared.js";

const list = $("#transcript");
const choice = $("#track");
const OPENING_CHARACTERS = 30;
let shown = [];
let current = null;

export function clear() {
  shown = [];
  choice.hidden = true;
  list.replaceChildren();
}

const trackOf = (cue) => `${cue.signal} ${cue.track}`;

// Of several tracks, such as languages, it begins with the one that matched, or else the first.
export function show(cues, hit, seek) {
  const isMatched = (cue) =>
    hit.words?.some((words) => words.signal === cue.signal && words.text.includes(cue.text) && cue.start < words.end && words.start < cue.end);
  const line = (cue) => {
    const properties = { className: isMatched(cue) ? "matched" : "", onclick: () => seek(cue.start) };
    const parts = [element("time", {}, formatTime(cue.start)), element("span", { dir: "auto" }, cue.text)];
    return element("li", {}, element("button", properties, ...parts));
  };
  const firsts = cues.filter((cue, place) => !place || trackOf(cue) !== trackOf(cues[place - 1]));
  const option = (cue) => element("option", { value: trackOf(cue) }, `${cue.signal}: ${cue.text.slice(0, OPENING_CHARACTERS)}…`);
  choice.replaceChildren(...firsts.map(option));
  choice.hidden = firsts.length < 2;
  choice.onchange = () => {
    shown = cues.filter((cue) => trackOf(cue) === choice.value);
    list.replaceChildren();
    for (const cue of shown) list.append(line(cue));
    follow(hit.start);
  };
  if (cues.length) choice.value = trackOf(cues.find(isMatched) ?? cues[0]);
  choice.onchange();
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
