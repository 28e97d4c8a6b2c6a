import { change, get } from "../api";
import { Action, DeleteButton } from "../ui/actions";
import { Chart } from "../ui/chart";
import { openDialog } from "../ui/dialog";
import { Heading, Subheading } from "../ui/layout";
import { Live } from "../ui/live";
import { type Columns, LiveTable, byId } from "../ui/table";
import { Badge, MIB, Name, size } from "../ui/text";

interface Worker {
  id: string;
  hostname: string;
  status: string;
  driver: string;
  used: { sandboxes: number; cpus: number; memoryMiB: number };
  capacity: { cpus: number; memoryMiB: number; spareDiskMiB: number };
}

interface QueueSample {
  at: string;
  running: number;
  forWorker: { jobs: number; seconds: number };
  forSandbox: { jobs: number; seconds: number };
}

function actions({ id, hostname, status }: Worker) {
  const path = `/v1/workers/${id}`;
  const askToDrain = () =>
    openDialog({
      title: "Drain",
      text: `${hostname} finishes its running jobs, saves its sandboxes and takes no others.`,
      submit: () => change("POST", `${path}/drain`),
    });
  return (
    <>
      {status === "ready" && <button onClick={askToDrain}>Drain</button>}
      {["draining", "drained"].includes(status) && (
        <Action work={() => change("POST", `${path}/undrain`)}>Undrain</Action>
      )}
      {["drained", "lost"].includes(status) && (
        <DeleteButton path={path} verb="Forget">
          If its process still runs, it exits.
        </DeleteButton>
      )}
    </>
  );
}

const COLUMNS: Columns<Worker> = {
  Host: ({ id, hostname }) => (
    <div>
      <Name text={hostname} />
      <small>
        <code>{id}</code>
      </small>
    </div>
  ),
  Status: (worker) => <Badge word={worker.status} />,
  Driver: (worker) => worker.driver,
  Sandboxes: (worker) => worker.used.sandboxes,
  Memory: ({ used, capacity }) => (
    <div>
      <progress aria-hidden="true" value={used.memoryMiB} max={capacity.memoryMiB} />
      {size(used.memoryMiB * MIB)} of {size(capacity.memoryMiB * MIB)}
    </div>
  ),
  "vCPUs / CPUs": ({ used, capacity }) => `${used.cpus} / ${capacity.cpus}`,
  "Spare disk": (worker) => size(worker.capacity.spareDiskMiB * MIB),
  Actions: actions,
};

const charts = (samples: QueueSample[]) => (
  <div class="charts">
    <Chart
      title="Jobs"
      samples={samples}
      series={{
        "Waiting for a worker": (sample) => sample.forWorker.jobs,
        "In their sandbox": (sample) => sample.forSandbox.jobs,
        Running: (sample) => sample.running,
      }}
    />
    <Chart
      title="Longest wait, in seconds"
      samples={samples}
      series={{
        "For a worker": (sample) => sample.forWorker.seconds,
        "In their sandbox": (sample) => sample.forSandbox.seconds,
      }}
    />
  </div>
);

export const WorkersPage = () => (
  <>
    <Heading title="Workers" />
    <LiveTable path="/v1/workers" columns={COLUMNS} idOf={byId} empty="No worker has started yet." />
    <Subheading title="Queue" />
    <Live source="queue" load={() => get<QueueSample[]>("/v1/queue")}>
      {charts}
    </Live>
  </>
);
