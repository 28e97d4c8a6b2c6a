import { get } from "../../api";
import { Chart } from "../../ui/chart";
import { Empty } from "../../ui/layout";
import { Live } from "../../ui/live";
import { MIB } from "../../ui/text";

interface Sample {
  at: string;
  cpuPercent: number;
  memoryBytes: number;
  cacheBytes: number;
  diskBytes: number;
}

export function Metrics({ environmentId: id }: { environmentId: string }) {
  const charts = (samples: Sample[]) => (
    <div class="charts">
      <Chart title="CPU, in percent" samples={samples} series={{ Used: (sample) => sample.cpuPercent }} />
      <Chart
        title="Memory, in MiB"
        samples={samples}
        series={{ Used: (sample) => sample.memoryBytes / MIB, Cache: (sample) => sample.cacheBytes / MIB }}
      />
      <Chart title="Disk, in MiB" samples={samples} series={{ Used: (sample) => sample.diskBytes / MIB }} />
    </div>
  );
  return (
    <Live source={id} load={() => get<Sample[]>(`/v1/environments/${id}/metrics`)} seconds={5}>
      {(samples) =>
        samples.length > 0 ? (
          charts(samples)
        ) : (
          <Empty>Nothing was measured in the last hour. berm measures an Environment only while it runs.</Empty>
        )
      }
    </Live>
  );
}
