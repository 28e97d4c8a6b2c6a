// The dialogs that make and use checkpoints.

import { change } from "../../api";
import type { Checkpoint, Environment, Variables } from "../../types";
import { type Field, openDialog } from "../../ui/dialog";
import { Name, Time, go } from "../../ui/text";

/** A checkpoint, with the words that tell it from the others. */
export type LabelledCheckpoint = Checkpoint & { label: string };

const memoryField = (isOffered: boolean): Record<string, Field> =>
  isOffered ? { memory: { label: "With its running processes", kind: "checkbox" } } : {};

const describe = ({ id, label, createdAt }: LabelledCheckpoint) => (
  <p class="card chosen">
    <Name text={label} />
    <small>
      <Time at={createdAt} /> · <code>{id}</code>
    </small>
  </p>
);

export function askToCheckpoint({ id, isolation }: Environment) {
  openDialog({
    title: "Checkpoint",
    text: "A checkpoint with a name never expires.",
    fields: { name: { label: "Name" }, ...memoryField(isolation === "microvm") },
    verb: "Save",
    submit: ({ name, memory }) => change("POST", `/v1/environments/${id}/checkpoints`, { name, memory: !!memory }),
  });
}

/** Without a checkpoint, it forks the present files, and goes to the fork. */
export function askToFork(environment: Environment, checkpoint?: LabelledCheckpoint) {
  async function submit({ name, memory }: Variables) {
    const request = { name, memory: !!memory, snapshotId: checkpoint?.id };
    const fork = await change<Environment>("POST", `/v1/environments/${environment.id}/forks`, request);
    if (!checkpoint) go("environments", fork.id);
  }
  openDialog({
    title: "Fork",
    text: (
      <>
        A new Environment gets the files of <Name text={environment.name} />{" "}
        {checkpoint ? <>at this checkpoint: {describe(checkpoint)}</> : "as they are now."}
      </>
    ),
    fields: {
      name: { label: "Name", value: `${[...environment.name].slice(0, 90).join("")}-fork` },
      ...memoryField(checkpoint ? checkpoint.memory : environment.isolation === "microvm"),
    },
    submit,
  });
}

export function askToRollBack({ id, name, platform }: Environment, checkpoint: LabelledCheckpoint) {
  const request = { snapshotId: checkpoint.id, expectedRevision: platform.workspaceRevision };
  openDialog({
    title: "Roll back",
    text: (
      <>
        The processes of <Name text={name} /> end, and its present files are kept as a checkpoint. It then goes back to:{" "}
        {describe(checkpoint)}
      </>
    ),
    fields: memoryField(checkpoint.memory),
    submit: ({ memory }) => change("POST", `/v1/environments/${id}/rollbacks`, { ...request, memory: !!memory }),
  });
}
