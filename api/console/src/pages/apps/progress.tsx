// Follows a job that the user has started on an App's page.

import { useEffect } from "preact/hooks";

import { get } from "../../api";
import { Output } from "../../terminal/output";
import type { Job } from "../../types";
import { announceChange, useLive } from "../../ui/live";
import { Problem } from "../../ui/problem";
import { CodeName, duration } from "../../ui/text";
import { CancelButton, JobOutcome, commandOf } from "../jobs";

export interface StartedJob {
  id: string;
  label: string;
}

export function Progress({ id, label }: StartedJob) {
  const { data: job, failure } = useLive(id, () => get<Job>(`/v1/jobs/${id}`), 1);
  useEffect(() => {
    if (job?.finishedAt) announceChange();
  }, [job?.finishedAt]);
  const command = job && commandOf(job);
  return (
    <div class="progress">
      <p role="status">
        <CodeName text={label} />
        {job && <JobOutcome job={job} />}
        <span class="faint">{job && duration(job)}</span>
        {job && <CancelButton job={job} />}
      </p>
      <Problem failure={failure ?? job?.error ?? command?.error} />
      {command && <Output source={id} label="Output" feed={(write) => write(command.output)} />}
      {command?.truncated && <p class="faint">Only the first 64 KiB are kept.</p>}
    </div>
  );
}
