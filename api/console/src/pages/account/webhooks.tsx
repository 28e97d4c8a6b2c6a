import { change } from "../../api";
import type { Variables } from "../../types";
import { DeleteButton } from "../../ui/actions";
import { openDialog, splitList } from "../../ui/dialog";
import { Subheading } from "../../ui/layout";
import { type Columns, LiveTable, byId } from "../../ui/table";
import { Badge, Link, Name, Time } from "../../ui/text";
import { showOnce } from "./shown-once";

const ROOT = "/v1/webhooks";

interface Webhook {
  id: string;
  url: string;
  eventTypes: string[];
  createdAt: string;
  secret?: string;
}

interface Delivery {
  eventId: string;
  eventType: string;
  status: string;
  createdAt: string;
  nextAttemptAt: string | null;
  attempts: { httpStatus: number | null; error: string | null }[];
}

const COLUMNS: Columns<Webhook> = {
  URL: ({ id, url }) => (
    <Link to={["account", "webhooks", id]}>
      <Name text={url} />
    </Link>
  ),
  Events: ({ eventTypes }) => <Name text={eventTypes.join(", ") || "all"} />,
  Created: (webhook) => <Time at={webhook.createdAt} />,
  Actions: ({ id, url }) => (
    <DeleteButton path={`${ROOT}/${id}`}>
      berm sends no more events to <Name text={url} />.
    </DeleteButton>
  ),
};

const DELIVERY_COLUMNS: Columns<Delivery> = {
  Event: (delivery) => delivery.eventType,
  Status: (delivery) => <Badge word={delivery.status} />,
  Created: (delivery) => <Time at={delivery.createdAt} />,
  Answers: ({ attempts }) => <Name text={attempts.map((attempt) => attempt.httpStatus ?? attempt.error).join(", ")} />,
  "Next attempt": ({ nextAttemptAt }) => nextAttemptAt && <Time at={nextAttemptAt} />,
};

function askToCreate() {
  async function submit({ url, types }: Variables) {
    const eventTypes = types.trim() ? splitList(types) : undefined;
    const created = await change<Webhook>("POST", ROOT, { url: url.trim(), eventTypes });
    showOnce("The secret that signs its requests", created.secret ?? null);
  }
  const hint = "Such as run.finished or environment.*. The default is all.";
  const fields = { url: { label: "URL" }, types: { label: "Events", isOptional: true, hint } };
  openDialog({ title: "New webhook", fields, verb: "Create", submit });
}

export const Webhooks = ({ webhookId }: { webhookId?: string }) =>
  webhookId ? (
    <>
      <Subheading title="Deliveries" />
      <LiveTable
        path={`${ROOT}/${webhookId}/deliveries`}
        columns={DELIVERY_COLUMNS}
        idOf={(delivery) => delivery.eventId}
        empty="No event has been sent yet."
      />
    </>
  ) : (
    <>
      <Subheading title="Webhooks">
        <button onClick={askToCreate}>New webhook</button>
      </Subheading>
      <LiveTable path={ROOT} columns={COLUMNS} idOf={byId} empty="No webhook." />
    </>
  );
