// Numbers as text, and text into the page. Nothing here or elsewhere parses a string as HTML.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Leaves unchanged text alone, so that a selection in it survives each refresh.
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function showText(target, text) {
  setText(target, text || "");
  target.hidden = !text;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const amount = (value) => compact.format(Math.round(value * 100) / 100);
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const perSecond = (value) => `${amount(value)}/s`;
const seconds = (duration) => duration.secs + duration.nanos / 1e9;

function span(length) {
  if (length === 0) return "0";
  const units = [[86400, "d"], [3600, "h"], [120, "min", 60], [1, "s"], [1e-3, "ms"], [0, "µs", 1e-6]];
  const [least, unit, size = least] = units.find(([least]) => length >= least);
  return `${Number((length / size).toPrecision(3))} ${unit}`;
}

const timeOfDay = (unixMs) => new Date(unixMs).toLocaleTimeString([], { hourCycle: "h23" });
