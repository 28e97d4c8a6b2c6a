// Prompts to an Environment's coding agent, and their Sessions.

import { useState } from "preact/hooks";

import { list } from "../../api";
import type { Environment, Run } from "../../types";
import { CommandBox } from "../../ui/actions";
import { Empty } from "../../ui/layout";
import { Live } from "../../ui/live";
import { type Columns, Table, byId } from "../../ui/table";
import { Link, Time } from "../../ui/text";
import { RunLink, RunOutcome, startRun } from "../runs";

const MAX_LISTED = 100;

interface Session {
  id: string;
  name: string | null;
  createdAt: string;
}

async function load(path: string) {
  const [sessions, runs] = await Promise.all([
    list<Session>(`${path}/sessions`, MAX_LISTED),
    list<Run>(`${path}/runs`, MAX_LISTED),
  ]);
  return { sessions: sessions.rows, prompts: runs.rows.filter((run) => run.prompt !== null) };
}

const labelOf = (session: Session) => session.name ?? `Session of ${new Date(session.createdAt).toLocaleString()}`;

export function Prompts({ environment: { id, harness } }: { environment: Environment }) {
  const [sessionId, setSessionId] = useState("");
  if (!harness) {
    return (
      <Empty>
        This Environment has no coding agent yet. Set its harness under{" "}
        <Link to={["environments", id, "settings"]}>Settings</Link>.
      </Empty>
    );
  }
  const columns = (sessions: Session[]): Columns<Run> => ({
    Prompt: (run) => <RunLink run={run} />,
    Status: (run) => <RunOutcome run={run} />,
    Session: (run) => sessions.filter((session) => session.id === run.sessionId).map(labelOf),
    Created: (run) => <Time at={run.createdAt} />,
  });
  const send = (prompt: string) => startRun(id, { prompt, sessionId: sessionId || undefined });
  return (
    <Live source={id} load={() => load(`/v1/environments/${id}`)} seconds={4}>
      {({ sessions, prompts }) => (
        <>
          <CommandBox label="A prompt" verb="Send" send={send}>
            <select aria-label="Session" onChange={(event) => setSessionId(event.currentTarget.value)}>
              <option value="">A new Session</option>
              {sessions.map((session) => (
                <option key={session.id} value={session.id}>
                  {labelOf(session)}
                </option>
              ))}
            </select>
          </CommandBox>
          <Table
            rows={prompts.filter((run) => !sessionId || run.sessionId === sessionId)}
            columns={columns(sessions)}
            idOf={byId}
            empty="No prompt among the recent Runs."
          />
        </>
      )}
    </Live>
  );
}
