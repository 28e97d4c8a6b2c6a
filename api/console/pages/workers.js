import { change, get, list } from "../api.js";
import { chart } from "../chart.js";
import { html } from "../dom.js";
import { live } from "../live.js";
import { action, ask, badge, code, heading, name, size, table } from "../widgets.js";

/** @param {any} worker */
function actions(worker) {
  const path = `/v1/workers/${worker.id}`;
  async function drain() {
    const text = [name(worker.hostname), " finishes its running jobs, saves its sandboxes and takes no others."];
    if ((await ask({ title: "Drain", text, verb: "Drain" })) !== null) await change("POST", `${path}/drain`);
  }
  async function forget() {
    if (
      (await ask({
        title: "Forget",
        text: "If its process still runs, it exits.",
        verb: "Forget",
        dangerous: true,
      })) !== null
    )
      await change("DELETE", path);
  }
  return [
    worker.status === "ready" && action("Drain", drain),
    ["draining", "drained"].includes(worker.status) && action("Undrain", () => change("POST", `${path}/undrain`)),
    ["drained", "lost"].includes(worker.status) && action("Forget", forget, "danger"),
  ];
}

/** @type {import("../widgets.js").Columns} */
const COLUMNS = {
  Host: (worker) => [name(worker.hostname), html("div", { class: "faint" }, code(worker.id))],
  Status: (worker) => badge(worker.status),
  Driver: (worker) => worker.driver,
  Sandboxes: (worker) => worker.used.sandboxes,
  Memory: ({ used, capacity }) => [
    html("progress", { value: used.memoryMiB, max: capacity.memoryMiB }),
    html("div", {}, `${size(used.memoryMiB)} of ${size(capacity.memoryMiB)}`),
  ],
  "vCPUs / CPUs": ({ used, capacity }) => `${used.cpus} / ${capacity.cpus}`,
  "Spare disk": (worker) => size(worker.capacity.spareDiskMiB),
  "": actions,
};

/** @param {any[]} samples */
function charts(samples) {
  const jobs = chart("Jobs", samples, {
    "Waiting for a worker": (sample) => sample.forWorker.jobs,
    "In their sandbox": (sample) => sample.forSandbox.jobs,
    Running: (sample) => sample.running,
  });
  const waits = chart("Longest wait, in seconds", samples, {
    "For a worker": (sample) => sample.forWorker.seconds,
    "In their sandbox": (sample) => sample.forSandbox.seconds,
  });
  return html("div", { class: "charts" }, jobs, waits);
}

export function workers() {
  // Each heartbeat would draw the table again.
  const load = async () =>
    (await list("/v1/workers", {}, 1000)).rows.map((worker) => ({ ...worker, heartbeatAt: null }));
  const all = live(load, (rows) => table(rows, COLUMNS, "No worker has started yet."));
  return [heading("Workers"), all, html("h2", {}, "Queue"), live(() => get("/v1/queue"), charts)];
}
