import { change } from "../../api";
import { DeleteButton } from "../../ui/actions";
import { openDialog } from "../../ui/dialog";
import { Subheading } from "../../ui/layout";
import { type Columns, LiveTable } from "../../ui/table";
import { CodeName, Time } from "../../ui/text";

interface Secret {
  name: string;
  updated_at: string;
}

export function Secrets({ path }: { path: string }) {
  function urlOf(name: string) {
    if (!/^\w+$/.test(name)) throw new Error("A name can have only letters, digits and underscores.");
    return `${path}/secrets/${name}`;
  }
  const askToSet = (name?: string) =>
    openDialog({
      title: "Set a Secret",
      text: "The App's servers get it as a variable, and restart. Nobody can read it back.",
      fields: {
        name: { label: "Name", value: name, isReadOnly: Boolean(name) },
        value: { label: "Value", kind: "lines" },
      },
      verb: "Save",
      submit: ({ name, value }) => change("PUT", urlOf(name.trim()), { value }),
    });
  const columns: Columns<Secret> = {
    Name: ({ name }) => <CodeName text={name} />,
    Changed: (secret) => <Time at={secret.updated_at} />,
    Actions: ({ name }) => (
      <>
        <button onClick={() => askToSet(name)}>Replace</button>
        <DeleteButton path={urlOf(name)}>
          This deletes <CodeName text={name} />, and restarts the App's servers.
        </DeleteButton>
      </>
    ),
  };
  return (
    <>
      <Subheading title="Secrets">
        <button onClick={() => askToSet()}>Add a Secret</button>
      </Subheading>
      <LiveTable path={`${path}/secrets`} columns={columns} idOf={({ name }) => name} empty="No Secret." />
    </>
  );
}
