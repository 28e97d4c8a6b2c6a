import { type Columns, LiveTable, byId } from "../ui/table";
import { Name, Time, inWords } from "../ui/text";

type SandboxEvent = { id: string; kind: string; reason: string; message: string | null } & (
  { createdAt: string } | { created_at: string }
);

const COLUMNS: Columns<SandboxEvent> = {
  Event: (event) => inWords(event.kind),
  Time: (event) => <Time at={"createdAt" in event ? event.createdAt : event.created_at} />,
  Reason: (event) => inWords(event.reason),
  Message: (event) => event.message && <Name text={event.message} />,
};

/** `sandbox` is the path of an App or an Environment. */
export const Events = ({ sandbox }: { sandbox: string }) => (
  <LiveTable path={`${sandbox}/events`} columns={COLUMNS} idOf={byId} empty="No event yet." />
);
