// An App's uncommitted changes, and its commits. Each read from Git keeps the App awake, so none is repeated.

import { change, get, startJob } from "../../api";
import { openDialog } from "../../ui/dialog";
import { Subheading } from "../../ui/layout";
import { Live, useLive } from "../../ui/live";
import { Patch } from "../../ui/patch";
import { type Columns, LiveTable, byId } from "../../ui/table";
import { Badge, Name, Time } from "../../ui/text";
import type { StartedJob } from "./progress";

interface Commit {
  id: string;
  commit_sha: string;
  message: string;
  created_at: string;
}

const readGit = (path: string, mode: string) => get<{ output: string; truncated: boolean }>(`${path}/git?mode=${mode}`);

function CommitButton({ path }: { path: string }) {
  const submit = (values: object) => change("POST", `${path}/commits`, values);
  const fields = { message: { label: "Message" } };
  return (
    <button class="primary" onClick={() => openDialog({ title: "Commit all changes", fields, verb: "Commit", submit })}>
      Commit all changes
    </button>
  );
}

export const Changes = ({ path }: { path: string }) => (
  <>
    <Subheading title="Since the current commit">
      <CommitButton path={path} />
    </Subheading>
    <Live source={path} load={() => readGit(path, "diff")} seconds={0}>
      {({ output, truncated }) => (
        <>
          <Patch text={output} />
          {truncated && <p class="faint">There are more changes than can be shown.</p>}
        </>
      )}
    </Live>
  </>
);

interface CommitsProps {
  path: string;
  /** The commit that production serves. */
  liveSha?: string | null;
  follow: (job: StartedJob) => void;
}

export function Commits({ path, liveSha, follow }: CommitsProps) {
  const history = useLive(path, () => readGit(path, "history"), 0).data?.output;
  function askTo(title: string, route: string, effect: string, commit: Commit) {
    const sha = commit.commit_sha.slice(0, 8);
    const text = (
      <>
        {effect}
        <p class="card chosen">
          <Name text={commit.message} />
          <small>
            <Time at={commit.created_at} /> · <code>{sha}</code>
          </small>
        </p>
      </>
    );
    const submit = async () =>
      follow({ id: await startJob(`${path}/${route}`, { commit_id: commit.id }), label: `${title} of ${sha}` });
    openDialog({ title, text, submit });
  }
  const restoreEffect = "Unsaved work is committed first. The files then become those of this commit:";
  const columns: Columns<Commit> = {
    Message: (commit) => (
      <>
        <Name text={commit.message} /> {history?.startsWith(commit.commit_sha) && <Badge word="current" />}{" "}
        {commit.commit_sha === liveSha && <Badge word="live" />}
      </>
    ),
    Commit: (commit) => <code>{commit.commit_sha.slice(0, 8)}</code>,
    Created: (commit) => <Time at={commit.created_at} />,
    Actions: (commit) => (
      <>
        <button onClick={() => askTo("Restore", "restore", restoreEffect, commit)}>Restore</button>
        <button onClick={() => askTo("Deploy", "deployments", "Production will serve this commit:", commit)}>
          Deploy
        </button>
      </>
    ),
  };
  return (
    <>
      <Subheading title="Commits">
        <CommitButton path={path} />
      </Subheading>
      <LiveTable path={`${path}/commits`} columns={columns} idOf={byId} empty="No commit has been backed up yet." />
    </>
  );
}
