// Under the video: the whole file as a strip with its hits, and the open moment's ends, which the user can move.

import { $, element, formatSpan, formatTime } from "./shared.js";

const FAINTEST_HIT = 0.25;
const slider = $("#strip input");
const mark = element("mark", {});
let ends = { start: 0, end: 0 };
let seconds = 0;
let seekTo = null;
let isDragged = false;

export const span = () => ends;
export const duration = () => seconds;

function placed(bar, { start, end }) {
  Object.assign(bar.style, { left: `${(100 * start) / seconds}%`, width: `${(100 * (end - start)) / seconds}%` });
  return bar;
}

export function setSpan({ start, end }) {
  ends = { start, end };
  $("#start").value = start;
  $("#end").value = end;
  placed(mark, ends);
}

export function show(fileSeconds, hits) {
  seconds = slider.max = fileSeconds;
  const best = Math.max(1e-6, ...hits.map((hit) => hit.score ?? 0));
  const bars = hits.map((hit) => {
    const bar = element("button", { title: `Go to the hit at ${formatSpan(hit)}`, onclick: () => seekTo(hit.start) });
    bar.style.opacity = Math.max(FAINTEST_HIT, (hit.score ?? best) / best);
    return placed(bar, hit);
  });
  $("#strip div").replaceChildren(...bars, placed(mark, ends));
  follow(ends.start);
}

export function follow(time) {
  if (!isDragged) slider.value = time;
  $("#clock").value = `${formatTime(slider.valueAsNumber)} / ${formatTime(seconds)}`;
}

// An end that passes the other one takes it along, and the moment keeps its length.
function moved(name, value) {
  const time = Math.round(1000 * Math.min(Math.max(value, 0), seconds)) / 1000;
  const length = Math.round(ends.end - ends.start) || 1;
  const next = { ...ends, [name]: time };
  if (next.start >= next.end && name === "start") next.end = Math.min(time + length, seconds);
  if (next.start >= next.end && name === "end") next.start = Math.max(time - length, 0);
  return next.start < next.end ? next : ends;
}

export function listen({ now, seek, onSpan }) {
  seekTo = seek;
  for (const name of ["start", "end"]) {
    const move = (value) => {
      setSpan(moved(name, value));
      onSpan(ends);
    };
    $(`#${name}`).onchange = ({ target }) => move(target.valueAsNumber);
    $(`#${name}-here`).onclick = () => move(now());
  }
  slider.oninput = () => {
    isDragged = true;
    follow();
  };
  slider.onchange = () => {
    isDragged = false;
    seek(slider.valueAsNumber);
  };
}
