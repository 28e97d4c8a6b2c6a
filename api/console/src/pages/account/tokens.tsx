import { change, list } from "../../api";
import type { Variables } from "../../types";
import { Action, DeleteButton } from "../../ui/actions";
import { openDialog } from "../../ui/dialog";
import { Subheading } from "../../ui/layout";
import { ResourceName } from "../../ui/resource-name";
import { type Columns, LiveTable, byId } from "../../ui/table";
import { Badge, Name, Time } from "../../ui/text";
import { showOnce } from "./shown-once";

const ROOT = "/v1/tokens";
const MAX_CHOICES = 300;

interface Token {
  id: string;
  name: string;
  appId: string | null;
  projectId: string | null;
  operator: boolean;
  expiresAt: string | null;
  lastUsedAt: string | null;
  token?: string;
}

/** Each choice's value is the JSON of the fields that give a token that scope. */
async function scopesIn(path: string, kind: string, field: string) {
  const { rows } = await list<{ id: string; name: string }>(path, MAX_CHOICES);
  return rows.map(({ id, name }): [string, string] => [JSON.stringify({ [field]: id }), `${kind} ${name}`]);
}

async function askToCreate() {
  const projects = await scopesIn("/v1/projects", "The Project", "projectId");
  const apps = await scopesIn("/api/apps", "The App", "appId");
  async function submit({ name, scope, days }: Variables) {
    const expiresInSeconds = days ? Number(days) * 86_400 : undefined;
    const created = await change<Token>("POST", ROOT, { name, expiresInSeconds, ...JSON.parse(scope) });
    showOnce("The new token", created.token ?? null);
  }
  openDialog({
    title: "New token",
    fields: {
      name: { label: "Name" },
      scope: { label: "It reaches", choices: [["{}", "The whole account"], ...projects, ...apps] },
      days: { label: "Days until it expires", kind: "number", min: 1, max: 3650, isOptional: true },
    },
    verb: "Create",
    submit,
  });
}

function reachOf({ appId, projectId, operator }: Token) {
  if (appId)
    return (
      <>
        the App <ResourceName kind="app" id={appId} />
      </>
    );
  if (projectId)
    return (
      <>
        the Project <ResourceName kind="project" id={projectId} />
      </>
    );
  return operator ? "the account and the fleet" : "the account";
}

export function Tokens({ ownId }: { ownId: string }) {
  const columns: Columns<Token> = {
    Name: ({ id, name }) => (
      <>
        <Name text={name} /> {id === ownId && <Badge word="current" />}
      </>
    ),
    Reaches: reachOf,
    "Last used": ({ lastUsedAt }) => (lastUsedAt ? <Time at={lastUsedAt} /> : "never"),
    Expires: ({ expiresAt }) => (expiresAt ? <Time at={expiresAt} /> : "never"),
    Actions: ({ id, name }) => (
      <DeleteButton path={`${ROOT}/${id}`} verb="Revoke">
        The token <Name text={name} /> stops working at once. {id === ownId && "You are signed in with it."}
      </DeleteButton>
    ),
  };
  return (
    <>
      <Subheading title="Tokens">
        <Action work={askToCreate}>New token</Action>
      </Subheading>
      <LiveTable path={ROOT} columns={columns} idOf={byId} empty="No token." />
    </>
  );
}
