// The files of an App or an Environment: a list, and a page for one file.

import { useRef, useState } from "preact/hooks";

import { change, download, hasCode, send, unwrap } from "../api";
import type { Variables } from "../types";
import { Action, DeleteButton, useWork } from "../ui/actions";
import { openDialog } from "../ui/dialog";
import { Empty, Subheading } from "../ui/layout";
import { Live } from "../ui/live";
import { type Columns, LiveTable, Search } from "../ui/table";
import { CodeName, Link, go, size } from "../ui/text";
import { Editor } from "./editor";

interface Props {
  /** The path of the App or the Environment in the API. */
  sandbox: string;
  /** The address of this tab. */
  place: string[];
}

interface Listed {
  path: string;
  size: number;
  matches?: { line: number; text: string }[] | null;
}

function urlOf(sandbox: string, file: string) {
  const segments = file.split("/");
  // The browser would resolve such segments, and so reach another route.
  if (segments.some((segment) => /^\.{0,2}$/.test(segment))) {
    throw new Error("A path must be relative to the working folder, without an empty, `.` or `..` part.");
  }
  return `${sandbox}/files/${segments.map(encodeURIComponent).join("/")}`;
}

/** Does not wait for a command that is running. */
const write = async (sandbox: string, file: string, content: Blob, condition: Variables) =>
  change("PUT", `${urlOf(sandbox, file)}?immediate=true`, content, condition);

const ONLY_IF_NEW = { "If-None-Match": "*" };

/** A `file` that ends in a slash is a folder. */
export function Files({ file = "", ...props }: Props & { file?: string }) {
  const isFolder = file === "" || file.endsWith("/");
  return isFolder ? <Folder {...props} folder={file} /> : <FileView key={file} {...props} file={file} />;
}

/** A path in which each folder is a link. */
function PathLinks({ place, path, from = "" }: { place: string[]; path: string; from?: string }) {
  const parts = path.slice(from.length).match(/[^/]+\/?/g) ?? [];
  return (
    <code class="path">
      {parts.map((part, index) => (
        <Link to={[...place, from + parts.slice(0, index + 1).join("")]}>
          <bdi>{part}</bdi>
        </Link>
      ))}
    </code>
  );
}

const Breadcrumbs = ({ place, path }: { place: string[]; path: string }) => (
  <>
    <Link to={place}>All files</Link> <PathLinks place={place} path={path} />
  </>
);

/** Matches the files whose names have the text, in any case. */
function globFor(text: string) {
  const literal = text.replace(/[\\*?[\]{}]/g, "\\$&");
  return `**/*${literal.replace(/[a-z]/gi, (letter) => `[${letter.toLowerCase()}${letter.toUpperCase()}]`)}*`;
}

function Folder({ sandbox, place, folder }: Props & { folder: string }) {
  const [name, setName] = useState("");
  const [content, setContent] = useState("");
  const isSearch = Boolean(name || content);
  const columns: Columns<Listed> = {
    File: (file) => <PathLinks place={place} path={file.path} from={folder} />,
    Size: (file) => !file.path.endsWith("/") && size(file.size),
  };
  if (content)
    columns["First match"] = ({ matches }) => <CodeName text={`${matches?.[0].line}: ${matches?.[0].text}`} />;

  async function create({ path }: Variables) {
    await write(sandbox, path.trim(), new Blob(), ONLY_IF_NEW).catch((error) => {
      if (!hasCode(error, "precondition_failed")) throw error;
    });
    go(...place, path.trim());
  }
  const fields = { path: { label: "Path", value: folder } };
  return (
    <>
      <Subheading title={<Breadcrumbs place={place} path={folder} />}>
        <Search label="Find by name" onSearch={setName} />
        <Search label="Find text" onSearch={setContent} />
        <button onClick={() => openDialog({ title: "New file", fields, verb: "Create", submit: create })}>
          New file
        </button>
        <UploadButton sandbox={sandbox} folder={folder} />
      </Subheading>
      {/* Each read keeps the sandbox awake, so the list does not follow the files. */}
      <LiveTable
        path={`${sandbox}/files`}
        query={{ path: folder.slice(0, -1), glob: name && globFor(name), content, shallow: String(!isSearch) }}
        seconds={0}
        columns={columns}
        idOf={(file) => file.path}
        empty={`${isSearch ? "No such file" : "No file yet"}. Files that Git ignores are not listed.`}
      />
    </>
  );
}

function UploadButton({ sandbox, folder }: { sandbox: string; folder: string }) {
  const picker = useRef<HTMLInputElement>(null);
  const { isBusy, perform } = useWork();
  async function upload(input: HTMLInputElement) {
    const files = [...(input.files ?? [])];
    input.value = "";
    const existing: File[] = [];
    for (const file of files) {
      await write(sandbox, folder + file.name, file, ONLY_IF_NEW).catch((error) => {
        if (!hasCode(error, "precondition_failed")) throw error;
        existing.push(file);
      });
    }
    if (existing.length === 0) return;
    async function submit() {
      for (const file of existing) await write(sandbox, folder + file.name, file, {});
    }
    const text = `These files exist already: ${existing.map((file) => file.name).join(", ")}`;
    openDialog({ title: "Replace", text, isDangerous: true, submit });
  }
  return (
    <>
      <input
        ref={picker}
        type="file"
        multiple
        hidden
        onChange={({ currentTarget }) => perform(() => upload(currentTarget))}
      />
      <button aria-disabled={isBusy} onClick={() => picker.current?.click()}>
        {isBusy ? "Uploading…" : "Upload"}
      </button>
    </>
  );
}

interface Version {
  /** Null if the file is not text, or is too large. */
  content: string | null;
  etag: string;
}

async function read(sandbox: string, file: string): Promise<Version> {
  try {
    const response = await send(urlOf(sandbox, file));
    const { content } = await unwrap<{ content?: string | null }>(response);
    return { content: content ?? null, etag: response.headers.get("ETag") ?? "" };
  } catch (error) {
    if (hasCode(error, "file_limit")) return { content: null, etag: "" };
    throw error;
  }
}

function FileView({ sandbox, place, file }: Props & { file: string }) {
  return (
    <Live source={file} load={() => read(sandbox, file)} seconds={0}>
      {({ content, etag }) => (
        <>
          <Subheading title={<Breadcrumbs place={place} path={file} />}>
            <Action work={() => download(urlOf(sandbox, file), file.split("/").at(-1) ?? file)}>Download</Action>
            <DeleteButton path={`${urlOf(sandbox, file)}?immediate=true`} afterwards={() => go(...place)}>
              This deletes <CodeName text={file} />.
            </DeleteButton>
          </Subheading>
          {content === null ? (
            <Empty>This file is not text, or is over 1 MiB. Download it to see it.</Empty>
          ) : (
            <Editor url={urlOf(sandbox, file)} content={content} etag={etag} />
          )}
        </>
      )}
    </Live>
  );
}
