import { useState } from "preact/hooks";

import { change, get, startJob } from "../api";
import type { PageProps } from "../routing";
import { StreamedOutput } from "../terminal/output";
import type { Failure, Timed, Variables } from "../types";
import { Action, DeleteButton } from "../ui/actions";
import { openDialog } from "../ui/dialog";
import { Facts, Heading, Subheading } from "../ui/layout";
import { Live } from "../ui/live";
import { Problem } from "../ui/problem";
import { type Columns, LiveTable, Search, byId } from "../ui/table";
import { Badge, Link, Name, Time, duration, go, size } from "../ui/text";

interface Image {
  name: string;
  bytes: number;
  shared: boolean;
  createdAt: string;
}

interface Build extends Timed {
  id: string;
  name: string;
  status: string;
  error: Failure | null;
}

const IMAGE_COLUMNS: Columns<Image> = {
  Name: (image) => <Name text={image.name} />,
  For: (image) => (image.shared ? "all accounts" : "this account"),
  Size: (image) => size(image.bytes),
  Created: (image) => <Time at={image.createdAt} />,
  Actions: ({ name, shared }) =>
    !shared && (
      <DeleteButton path={`/v1/images/${encodeURIComponent(name)}`}>
        This deletes the image <Name text={name} />. Sandboxes that use it keep working.
      </DeleteButton>
    ),
};

const BUILD_COLUMNS: Columns<Build> = {
  Image: ({ id, name }) => (
    <Link to={["builds", id]}>
      <Name text={name} />
    </Link>
  ),
  Status: (build) => <Badge word={build.status} />,
  Created: (build) => <Time at={build.createdAt} />,
  Took: duration,
  Error: ({ error }) => error && <Name text={error.message} />,
};

function askToBuild() {
  const submit = async ({ name, dockerfile }: Variables) =>
    go("builds", (await change<Build>("POST", "/v1/builds", { name: name.trim(), dockerfile })).id);
  const hint = "To COPY your own files, build with: berm image build";
  openDialog({
    title: "Build an image",
    fields: {
      name: { label: "Name" },
      dockerfile: { label: "Dockerfile", kind: "lines", value: "FROM default\n", hint },
    },
    verb: "Build",
    submit,
  });
}

function askToPull() {
  const submit = async ({ name, reference }: Variables) =>
    go("jobs", await startJob("/v1/images", { name: name.trim(), reference: reference.trim() }));
  openDialog({
    title: "Pull an image",
    fields: { name: { label: "Name" }, reference: { label: "Image to pull", hint: "Such as python:3.13-slim" } },
    verb: "Pull",
    submit,
  });
}

export function ImagesPage({ me }: PageProps) {
  const [search, setSearch] = useState("");
  return (
    <>
      <Heading title="Images">
        <Search label="Find by name" onSearch={setSearch} />
        {!me.project_id && (
          <>
            <button onClick={askToPull}>Pull an image</button>
            <button class="primary" onClick={askToBuild}>
              Build an image
            </button>
          </>
        )}
      </Heading>
      <LiveTable
        path="/v1/images"
        query={{ search }}
        columns={IMAGE_COLUMNS}
        idOf={({ name, shared }) => `${shared} ${name}`}
        empty="No such image."
      />
      {!me.project_id && (
        <>
          <Subheading title="Builds" />
          <LiveTable path="/v1/builds" columns={BUILD_COLUMNS} idOf={byId} empty="No build yet." />
        </>
      )}
    </>
  );
}

export function BuildPage({ id }: PageProps) {
  const path = `/v1/builds/${id}`;
  const title = (build: Build) => (
    <>
      Build of <Name text={build.name} /> <Badge word={build.status} />
    </>
  );
  return (
    <Live source={id} load={() => get<Build>(path)}>
      {(build) => (
        <>
          <Heading title={title(build)}>
            {!build.finishedAt && (
              <Action work={() => change("POST", `${path}/cancel`)} tone="danger">
                Cancel
              </Action>
            )}
          </Heading>
          <Problem failure={build.error && { ...build.error, detail: null }} />
          <Facts of={{ Id: <code>{id}</code>, Created: <Time at={build.createdAt} />, Took: duration(build) }} />
          <StreamedOutput url={`${path}/logs?follow=true`} label="The build's log" />
        </>
      )}
    </Live>
  );
}
