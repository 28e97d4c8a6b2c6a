import { useState } from "preact/hooks";

import { change, get, startJob } from "../../api";
import type { PageProps } from "../../routing";
import type { App, Deployment, Variables } from "../../types";
import { Action, CommandBox, DeleteButton } from "../../ui/actions";
import { openDialog } from "../../ui/dialog";
import { Empty, Facts, Heading, Tabs } from "../../ui/layout";
import { Live } from "../../ui/live";
import { Problem } from "../../ui/problem";
import { type Columns, LiveTable, Search, byId } from "../../ui/table";
import { Badge, Link, Name, OutsideLink, Time, go } from "../../ui/text";
import { Events } from "../events";
import { Files } from "../files";
import { Jobs } from "../jobs";
import { Changes, Commits } from "./commits";
import { Logs } from "./logs";
import { Progress, type StartedJob } from "./progress";
import { Secrets } from "./secrets";

const ROOT = "/api/apps";

const production = (app: App) =>
  app.production ? <OutsideLink href={app.url}>{app.url}</OutsideLink> : <span class="faint">not deployed</span>;

const COLUMNS: Columns<App> = {
  Name: (app) => (
    <Link to={["apps", app.id]}>
      <Name text={app.name} />
    </Link>
  ),
  State: (app) => <Badge word={app.sandbox_status} />,
  Production: production,
  Created: (app) => <Time at={app.created_at} />,
};

const DEPLOYMENT_COLUMNS: Columns<Deployment> = {
  Commit: (deployment) => <code>{deployment.commit_sha?.slice(0, 8)}</code>,
  Status: (deployment) => <Badge word={deployment.status} />,
  Created: (deployment) => <Time at={deployment.created_at} />,
  Error: ({ error }) => error && <Name text={error.message} />,
};

export function AppsPage({ me }: PageProps) {
  const [search, setSearch] = useState("");
  const submit = async ({ name }: Variables) => go("apps", (await change<App>("POST", ROOT, { name })).id);
  const askToCreate = () =>
    openDialog({ title: "New App", fields: { name: { label: "Name" } }, verb: "Create", submit });
  const empty = search ? "No name has that text." : "No App yet. Choose New App to make one.";
  return (
    <>
      <Heading title="Apps">
        <Search label="Find by name" onSearch={setSearch} />
        {!me.app_id && (
          <button class="primary" onClick={askToCreate}>
            New App
          </button>
        )}
      </Heading>
      <LiveTable path={ROOT} query={{ search }} columns={COLUMNS} idOf={byId} empty={empty} />
    </>
  );
}

function Summary({ app, follow }: { app: App; follow: (job: StartedJob) => void }) {
  const path = `${ROOT}/${app.id}`;
  async function preview() {
    const { url } = await change<{ url: string }>("POST", `${path}/preview`);
    const text = (
      <>
        <OutsideLink href={url}>Open it</OutsideLink> within five minutes.
      </>
    );
    openDialog({ title: "The preview is up", text });
  }
  const askToDeploy = () =>
    openDialog({
      title: "Deploy",
      text: `All changes are committed, built, and published at ${app.url}.`,
      submit: async () => follow({ id: await startJob(`${path}/deployments`), label: "Deploy of all changes" }),
    });
  const askToUnpublish = () =>
    openDialog({
      title: "Unpublish",
      text: `${app.url} stops answering. Production's data is kept for the next deploy.`,
      isDangerous: true,
      submit: () => change("POST", `${path}/unpublish`),
    });
  const toggle = ["stopped", "failed"].includes(app.sandbox_status) ? "Start" : "Stop";
  const title = (
    <>
      <Name text={app.name} /> <Badge word={app.sandbox_status} />
    </>
  );
  const facts = {
    Id: <code>{app.id}</code>,
    Template: <Name text={app.template} />,
    Production: production(app),
    Created: <Time at={app.created_at} />,
  };
  return (
    <>
      <Heading title={title}>
        <Action work={preview}>Preview</Action>
        <button onClick={askToDeploy}>Deploy</button>
        {app.production && <button onClick={askToUnpublish}>Unpublish</button>}
        <Action work={() => change("POST", `${path}/${toggle.toLowerCase()}`)}>{toggle}</Action>
        <DeleteButton path={path} afterwards={() => go("apps")}>
          This deletes <Name text={app.name} /> with its files, commits, production and data.
        </DeleteButton>
      </Heading>
      <Problem failure={app.sandbox_error} />
      <Facts of={facts} />
    </>
  );
}

export function AppPage({ id, tab, item }: PageProps) {
  const path = `${ROOT}/${id}`;
  // These two are kept here, so that they outlast a change of tab.
  const [deployOrRestore, follow] = useState<StartedJob>();
  const [lastCommand, setLastCommand] = useState<StartedJob>();
  const run = async (command: string) =>
    setLastCommand({ id: await startJob(`${path}/commands`, { command }), label: command });
  const tabs = (app: App) => ({
    // The first tab must not read from the sandbox, or else a mere visit would start the App.
    Deployments: (
      <LiveTable path={`${path}/deployments`} columns={DEPLOYMENT_COLUMNS} idOf={byId} empty="No deployment yet." />
    ),
    Files: <Files sandbox={path} place={["apps", id, "files"]} file={item} />,
    Changes: <Changes path={path} />,
    Commits: <Commits path={path} liveSha={app.production?.commit_sha} follow={follow} />,
    Command: (
      <>
        <CommandBox label="A command for Bash" verb="Run" send={run} />
        {lastCommand ? <Progress {...lastCommand} /> : <Empty>A command runs in /app, and starts the App.</Empty>}
      </>
    ),
    Logs: <Logs path={path} />,
    Secrets: <Secrets path={path} />,
    Jobs: <Jobs query={{ appId: id }} />,
    Events: <Events sandbox={path} />,
  });
  return (
    <Live source={id} load={() => get<App>(path)}>
      {(app) => (
        <>
          <Summary app={app} follow={follow} />
          {deployOrRestore && <Progress {...deployOrRestore} />}
          <Tabs place={["apps", id]} wanted={tab} tabs={tabs(app)} />
        </>
      )}
    </Live>
  );
}
