
// The supervision tree. Rows are kept between refreshes, so that focus and selections survive.

const STATE_TONES = { running: "good", idle: "", starting: "busy", stopping: "warning", stopped: "", backing_off: "error" };
const rows = new Map();

function rowFor(name, parent) {
  if (!rows.has(name)) {
    const row = {
      state: element("span", "badge"),
      counts: element("span", "detail"),
      restart: element("button", "", "Restart"),
      jobName: element("span", ""),
      jobAge: element("span", ""),
      failure: element("div", "failure"),
      children: element("ul", ""),
    };
    row.job = element("div", "job", row.jobName, row.jobAge, row.restart);
    row.restart.ariaLabel = `Restart ${name}`;
    const head = element("div", "head", element("b", "", name), row.state, row.counts);
    row.item = element("li", "", element("div", "actor", head, row.job, row.failure), row.children);
    parent.append(row.item);
    rows.set(name, row);
  }
  return rows.get(name);
}

function showActor(name, parent, actor, counts) {
  const row = rowFor(name, parent);
  row.state.className = `badge ${STATE_TONES[actor.state]}`;
  setText(row.state, actor.state.replace("_", " "));
  setText(row.counts, [counts, counted(actor.restarts, "restart")].filter(Boolean).join(" · "));
  const failure = actor.last_failure;
  showText(row.failure, failure && `${timeOfDay(Date.now() - seconds(failure.age) * 1000)} ${failure.cause}`);
  row.job.hidden = actor.id === undefined;
  return row;
}

function showTree({ tree, stats, has_controls, stuck_after }, onRestart) {
  if (!tree) {
    rows.clear();
    return byId("tree").replaceChildren(element("li", "detail", "The pool has closed, and its actors have ended."));
  }
  if (!rows.size) byId("tree").replaceChildren();
  const root = showActor("Supervisor", byId("tree"), tree.supervisor).children;
  showActor("Scheduler", root, tree.scheduler, `${whole(stats.waiting)} waiting`);
  showActor("Ledger", root, tree.ledger, counted(stats.ledger.keys, "key"));
  const names = tree.workers.map((worker) => `Worker ${worker.id}`);
  for (const [name, row] of rows) {
    if (name.startsWith("Worker") && !names.includes(name)) {
      row.item.remove();
      rows.delete(name);
    }
  }
  tree.workers.forEach((worker, index) => {
    const row = showActor(names[index], root, worker, `${worker.process ? `pid ${worker.process.pid} · ` : ""}${counted(worker.jobs_run, "job")}`);
    const place = root.children[2 + index];
    if (place !== row.item) place.before(row.item);
    const age = worker.job && seconds(worker.job.age);
    const isStuck = worker.job && age >= stuck_after;
    row.job.className = `job ${isStuck ? "error" : worker.job ? "busy" : ""}`;
    setText(row.jobName, worker.job?.name ?? "no job");
    row.jobName.title = worker.job?.name ?? "";
    setText(row.jobAge, worker.job ? `${isStuck ? "stuck for " : ""}${span(age)}${worker.load > 1 ? `, and ${worker.load - 1} more` : ""}` : "");
    row.restart.hidden = !has_controls || worker.state === "stopped";
    row.restart.onclick = () => onRestart(worker.id);
  });
}
