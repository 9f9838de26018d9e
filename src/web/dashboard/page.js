
// Polls the server, and shows what it says.

const POLL_MS = 1000;
const PATIENCE_MS = 3000;
const MOST_SAMPLES = 900;
// From the origin, because a URL that carries a password cannot be fetched.
const base = location.origin + location.pathname.replace(/\/?$/, "/");

let state = null;
let heardAt = null;
let samples = [];
let cursor = null;

const HEALTH = {
  ready: ["good"],
  paused: ["warning", () => "Paused: jobs are accepted, but none starts."],
  stuck: ["error", () => "Every worker is stuck in a job, so nothing else can start."],
  unavailable: ["error", (health) => `No worker can start: ${health.cause}`],
  closing: ["warning", () => "Closing: new jobs are refused while the accepted ones finish."],
  closed: ["error", () => "The pool has closed."],
};

function showHealth({ pool, stats: { health, stuck } }) {
  const [tone, explain] = HEALTH[health.status];
  setText(byId("pool"), pool);
  document.title = `${pool}: ${health.status}`;
  byId("health").className = `badge ${tone}`;
  setText(byId("health"), health.status);
  byId("trouble").className = `banner ${explain ? tone : "warning"}`;
  showText(byId("trouble"), explain?.(health) ?? (stuck > 0 && `${counted(stuck, "job")} may be stuck.`));
  setText(byId("pause"), health.status === "paused" ? "Resume" : "Pause");
}

function showTiles({ stats }, points) {
  // Over a few seconds, so that the figures can be read while they change.
  const recent = points.slice(-5);
  const mean = (read) => recent.reduce((sum, point) => sum + read(point), 0) / (recent.length || 1);
  const refused = mean((point) => Object.values(point.refusals).reduce((sum, rate) => sum + rate, 0));
  const failed = mean((point) => point.failed);
  const waits = recent.flatMap((point) => point.wait?.[2] ?? []);
  const capacity = stats.queue_capacity > 2 ** 53 ? "no bound" : `capacity ${whole(stats.queue_capacity)}`;
  const { start, end } = stats.worker_range;
  const tiles = [
    ["Succeeded", perSecond(mean((point) => point.succeeded)), `${whole(stats.succeeded)} in all`],
    ["Waiting", whole(stats.waiting), capacity, stats.pressure >= 0.8 && "warning"],
    ["Running", whole(stats.running), `${counted(stats.workers, "worker")}${start === end ? "" : `, at most ${end}`}`, stats.stuck && "error"],
    ["Wait, p99", waits.length ? span(Math.max(...waits)) : "–", stats.oldest_waiting ? `oldest ${span(seconds(stats.oldest_waiting))}` : "none waiting"],
    ["Refused", perSecond(refused), `${whole(stats.refused)} in all`, refused && "error"],
    ["Failed", perSecond(failed), `${whole(stats.finished - stats.succeeded)} in all`, failed && "error"],
  ];
  byId("tiles").replaceChildren(...tiles.map(([name, value, detail, tone]) =>
    element("div", `card tile ${tone || ""}`, element("h2", "", name), element("strong", "", value), element("div", "detail", detail))));
}

function showEvents({ events }) {
  const list = byId("events");
  const newest = JSON.stringify(events[0] ?? null);
  if (list.dataset.newest === newest) return;
  list.dataset.newest = newest;
  const items = events.map(({ unix_ms, severity, text, times }) =>
    element("li", severity, element("time", "", timeOfDay(unix_ms)), element("span", "", times > 1 ? `${text} (${whole(times)} times)` : text)));
  list.replaceChildren(...(items.length ? items : [element("li", "detail", "Nothing of note has happened.")]));
}

function showShared({ shared }) {
  byId("shared").hidden = !shared;
  if (!shared) return;
  const { stats, dead_letters = [], outage } = shared;
  byId("redis").className = `badge ${outage ? "error" : "good"}`;
  setText(byId("redis"), outage ? "unreachable" : "connected");
  const counts = () => [`${whole(stats.ready)} ready`, `${whole(stats.delayed)} delayed`, `${whole(stats.leased)} taken`, counted(stats.dead, "dead letter")];
  setText(byId("shared-counts"), outage ?? counts().join(" · "));
  showText(byId("replicas"), stats && [`${counted(stats.replicas.length, "replica")}:`, ...stats.replicas].join("\n"));
  const list = byId("dead-letters");
  const ids = dead_letters.map((letter) => letter.id).join();
  if (list.dataset.ids === ids) return;
  list.dataset.ids = ids;
  list.replaceChildren(...dead_letters.map(({ id, job, code, age }) =>
    element("li", "error", element("time", "", timeOfDay(Date.now() - seconds(age) * 1000)), element("span", "", `${job}: ${code} `, element("span", "detail", id)))));
}

function showCharts() {
  if (!state) return;
  const to = state.now_ms;
  const from = to - byId("window").value * 1000;
  const points = toPoints(samples).filter((point) => point.at_ms >= from);
  const distance = (point) => Math.abs(point.at_ms - (from + cursor * (to - from)));
  const picked = cursor === null ? null : points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
  const view = { points, reasons: Object.keys(state.stats.refusals), from, to, picked, toUnixMs: (time) => heardAt - (to - time) };
  for (const chart of CHARTS) drawChart(chart, view);
}

async function ask(path, method) {
  const response = await fetch(base + path, { method, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `HTTP ${response.status}`);
}

async function refresh() {
  // After a loss the server may be a new one, whose samples do not follow on from ours.
  const last = document.body.classList.contains("stale") ? undefined : samples.at(-1);
  try {
    const fresh = await (await ask(last ? `state?after_ms=${last.at_ms}` : "state")).json();
    const followsOn = last && fresh.now_ms >= last.at_ms && fresh.stats.submitted >= state.stats.submitted;
    const kept = followsOn ? samples.filter((sample) => sample.at_ms <= last.at_ms) : [];
    [state, heardAt, samples] = [fresh, Date.now(), kept.concat(fresh.samples).slice(-MOST_SAMPLES)];
  } catch (error) {
    const since = heardAt ? `What you see is from ${timeOfDay(heardAt)}, ${span(Math.round((Date.now() - heardAt) / 1000))} ago. ` : "";
    showText(byId("lost"), `Lost the server (${error.message}). ${since}Still trying.`);
    document.body.classList.add("stale");
    document.title = `${state?.pool ?? "Pool"}: no connection`;
    byId("health").className = "badge error";
    return setText(byId("health"), "no connection");
  }
  showText(byId("lost"), "");
  document.body.classList.remove("stale");
  byId("controls").hidden = !state.has_controls;
  showHealth(state);
  showTiles(state, toPoints(samples));
  showTree(state, (id) => confirm(`Replace worker ${id} once it has finished its job?`) && control(`restart?worker=${id}`));
  showShared(state);
  showEvents(state);
  showCharts();
}

async function control(path) {
  showText(byId("refused"), await ask(path, "POST").then(() => "", (error) => `That was not done: ${error.message}.`));
  await refresh();
}

// Keeps a menu's choice for the next visit.
function remember(menu, apply) {
  const key = `workpool-${menu.id}`;
  menu.value = localStorage.getItem(key) ?? menu.value;
  menu.onchange = () => {
    localStorage.setItem(key, menu.value);
    apply(menu.value);
  };
  apply(menu.value);
}

buildCharts((position) => {
  cursor = position;
  showCharts();
});
remember(byId("theme"), (theme) => (document.documentElement.dataset.theme = theme));
remember(byId("window"), showCharts);
addEventListener("resize", showCharts);
byId("tree-link").href = `${base}tree`;
byId("dump-link").href = `${base}dump`;
byId("pause").onclick = () => control(state.stats.health.status === "paused" ? "resume" : "pause");
byId("open-resize").onclick = () => {
  ({ start: byId("min").value, end: byId("max").value } = state.stats.worker_range);
  byId("resize").returnValue = "";
  byId("resize").showModal();
};
byId("resize").onclose = () => byId("resize").returnValue && control(`resize?min=${byId("min").value}&max=${byId("max").value}`);

(async function poll() {
  await refresh().finally(() => setTimeout(poll, POLL_MS));
})();
