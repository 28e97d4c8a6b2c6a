import type { PageProps } from "../../routing";
import { Heading, Tabs } from "../../ui/layout";
import { type Columns, LiveTable } from "../../ui/table";
import { CodeName, Link, Name, Time } from "../../ui/text";
import { Tokens } from "./tokens";
import { DailyUsage, Limits } from "./usage";
import { Webhooks } from "./webhooks";

interface AuditEntry {
  action: string;
  createdAt: string;
  tokenName: string | null;
  jobId: string | null;
}

const AUDIT_COLUMNS: Columns<AuditEntry> = {
  Action: (entry) => <CodeName text={entry.action} />,
  Time: (entry) => <Time at={entry.createdAt} />,
  Token: (entry) => <Name text={entry.tokenName ?? "the operator's command line"} />,
  Job: ({ jobId }) => jobId && <Link to={["jobs", jobId]}>Show</Link>,
};

/** The tab takes the place of an id. */
export function AccountPage({ me, id: tab, tab: webhookId }: PageProps) {
  const ofWholeAccount = {
    Usage: (
      <>
        <Limits />
        <DailyUsage />
      </>
    ),
    Tokens: <Tokens ownId={me.token_id} />,
    Webhooks: <Webhooks webhookId={webhookId} />,
    Audit: (
      <LiveTable
        path="/v1/audit"
        columns={AUDIT_COLUMNS}
        idOf={(entry) => entry.createdAt + entry.action}
        empty="Nothing has been changed yet."
      />
    ),
  };
  return (
    <>
      <Heading title={<Name text={me.account_name} />} />
      <Tabs place={["account"]} wanted={tab} tabs={me.project_id ? { Usage: <DailyUsage /> } : ofWholeAccount} />
    </>
  );
}
