import { get } from "../../api";
import { Facts, Subheading } from "../../ui/layout";
import { Live } from "../../ui/live";
import { type Columns, LiveTable } from "../../ui/table";
import { MIB, size } from "../../ui/text";

const DAYS_SHOWN = 30;

type Resource = "sandboxes" | "cpus" | "memoryMiB" | "storedBytes";

interface Report {
  used: Record<Resource, number>;
  limits: Record<Resource | "requestsPerSecond", number | null>;
}

async function load() {
  const [report, credit] = await Promise.all([
    get<Report>("/v1/limits"),
    get<{ metered: boolean; balance: number }>("/v1/balance"),
  ]);
  return { ...report, credit };
}

function gauge({ used, limits }: Report, resource: Resource, format: (amount: number) => string = String) {
  const limit = limits[resource];
  if (limit === null) return `${format(used[resource])}, no limit`;
  return (
    <>
      {format(used[resource])} of {format(limit)}
      <progress aria-hidden="true" value={used[resource]} max={limit} />
    </>
  );
}

export const Limits = () => (
  <>
    <Subheading title="In use now" />
    <Live source="limits" load={load} seconds={5}>
      {(report) => (
        <Facts
          of={{
            Sandboxes: gauge(report, "sandboxes"),
            "Running CPUs": gauge(report, "cpus"),
            "Running memory": gauge(report, "memoryMiB", (mib) => size(mib * MIB)),
            Stored: gauge(report, "storedBytes", size),
            "Requests a second, at most": report.limits.requestsPerSecond,
            Credit: report.credit.metered && report.credit.balance.toFixed(2),
          }}
        />
      )}
    </Live>
  </>
);

interface Day {
  group: string;
  runningSeconds: number;
  cpuSeconds: number;
  memoryGiBSeconds: number;
  cost: number;
}

const hours = (seconds: number) => (seconds / 3600).toFixed(2);

const DAY_COLUMNS: Columns<Day> = {
  "Day (UTC)": (day) => day.group,
  "Running hours": (day) => hours(day.runningSeconds),
  "CPU hours": (day) => hours(day.cpuSeconds),
  "GiB hours of memory": (day) => hours(day.memoryGiBSeconds),
  Cost: (day) => day.cost.toFixed(2),
};

export function DailyUsage() {
  const from = new Date(Date.now() - DAYS_SHOWN * 86_400_000).toISOString().slice(0, 10);
  return (
    <>
      <Subheading title={`The last ${DAYS_SHOWN} days`} />
      <LiveTable
        path="/v1/usage"
        query={{ groupBy: "day", from }}
        seconds={60}
        columns={DAY_COLUMNS}
        idOf={(day) => day.group}
        empty="No usage has been recorded yet."
      />
    </>
  );
}
