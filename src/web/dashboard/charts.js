
// Line charts over the same stretch of time, with one cursor for all.

const PERCENTILES = [["p50", "teal"], ["p90", "blue"], ["p99", "violet"]];
const percentiles = (kind) => PERCENTILES.map(([name, colour], rank) => [name, colour, (point) => point[kind]?.[rank]]);
const REASON_COLOURS = ["red", "amber", "violet", "blue", "teal", "green"];

// A series is its name, its colour, and the function that reads its value from a point.
const CHARTS = [
  {
    title: "Throughput", format: perSecond, least: 1,
    series: () => [["succeeded", "green", (point) => point.succeeded], ["failed", "red", (point) => point.failed]],
  },
  {
    title: "Queue depth", format: amount, least: 2,
    series: () => [["waiting", "amber", (point) => point.waiting], ["running", "blue", (point) => point.running]],
  },
  { title: "Wait before starting", format: span, least: 1e-5, series: () => percentiles("wait") },
  { title: "Run time", format: span, least: 1e-5, series: () => percentiles("run") },
  {
    title: "Refusals by reason", format: perSecond, least: 1, empty: "Nothing has been refused",
    series: (reasons) =>
      reasons.map((code, index) => [code, REASON_COLOURS[index % REASON_COLOURS.length], (point) => point.refusals[code] ?? 0]),
  },
];

// Turns the totals in each pair of samples into rates.
function toPoints(samples) {
  return samples.slice(1).map((sample, index) => {
    const before = samples[index];
    const rate = (now, then = 0) => ((now - then) * 1000) / (sample.at_ms - before.at_ms);
    const refusals = Object.entries(sample.refusals).map(([code, total]) => [code, rate(total, before.refusals[code])]);
    return {
      ...sample,
      succeeded: rate(sample.succeeded, before.succeeded),
      failed: rate(sample.failed, before.failed),
      refusals: Object.fromEntries(refusals),
    };
  });
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function coloured(target, colour) {
  target.style.setProperty("--tone", `var(--${colour})`);
  return target;
}

// The least round number above `value` whose half is round too.
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((digit) => digit * power).find((round) => round >= value * 0.999);
}

const MARGIN = { left: 52, right: 8, top: 10, bottom: 20 };

// `onCursor` gets how far along the time axis the pointer is, from 0 to 1, or null once it leaves.
function buildCharts(onCursor) {
  for (const chart of CHARTS) {
    chart.when = element("span", "detail");
    chart.legend = element("div", "legend");
    chart.svg = shape("svg", { role: "img", "aria-label": chart.title });
    chart.svg.onpointermove = (event) => {
      const box = chart.svg.getBoundingClientRect();
      onCursor(Math.max(0, Math.min(1, (event.clientX - box.left - MARGIN.left) / (box.width - MARGIN.left - MARGIN.right))));
    };
    chart.svg.onpointerleave = () => onCursor(null);
    byId("charts").append(element("div", "card chart", element("h2", "", chart.title, chart.when), chart.legend, chart.svg));
  }
}

function drawChart(chart, { points, reasons, from, to, picked, toUnixMs }) {
  const { width, height } = chart.svg.getBoundingClientRect();
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const series = chart.series(reasons);
  const top = ceiling(Math.max(chart.least, ...series.flatMap(([, , read]) => points.map((point) => read(point) ?? 0))));
  const x = (time) => MARGIN.left + ((time - from) / (to - from)) * (right - MARGIN.left);
  const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);

  const levels = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
    shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, chart.format(value)),
  ]);
  const times = [[from, "start"], [(from + to) / 2, "middle"], [to, "end"]].map(([time, anchor]) =>
    shape("text", { x: x(time), y: height - 4, "text-anchor": anchor }, timeOfDay(toUnixMs(time))));
  const lines = series.map(([, colour, read]) => {
    // A second with no job has no percentile, and leaves a gap.
    const steps = points.map((point, index) => {
      if (read(point) === undefined) return "";
      const joins = index > 0 && read(points[index - 1]) !== undefined;
      return `${joins ? "L" : "M"}${x(point.at_ms).toFixed(1)} ${y(read(point)).toFixed(1)}${joins ? "" : "h0"}`;
    });
    return coloured(shape("path", { class: "series", d: steps.join("") }), colour);
  });
  const cursor = picked ? [shape("line", { class: "cursor", x1: x(picked.at_ms), x2: x(picked.at_ms), y1: MARGIN.top, y2: bottom })] : [];
  chart.svg.replaceChildren(...levels, ...times, ...lines, ...cursor);

  const shown = picked ?? points.at(-1);
  const entries = series.map(([name, colour, read]) => {
    const value = shown && read(shown);
    return coloured(element("span", "", `${name} `, element("b", "", value === undefined ? "–" : chart.format(value))), colour);
  });
  chart.legend.replaceChildren(...(entries.length ? entries : [element("div", "detail", chart.empty)]));
  setText(chart.when, picked ? timeOfDay(toUnixMs(picked.at_ms)) : "");
}
