// Edits the text of one file, and never overwrites a version that the user has not seen without asking.

import { useEffect, useState } from "preact/hooks";

import { hasCode, sendChange } from "../api";
import type { Variables } from "../types";
import { Action } from "../ui/actions";
import { openDialog } from "../ui/dialog";

interface Draft {
  text: string;
  /** Of the version that the text is based on. */
  etag: string;
}

/** By the files' URLs. They outlast a visit to another page, and the browser asks before it drops them. */
const unsavedDrafts = new Map<string, Draft>();
addEventListener("beforeunload", (event) => unsavedDrafts.size > 0 && event.preventDefault());

export function Editor({ url, content, etag }: { url: string; content: string; etag: string }) {
  const [draft, setDraft] = useState(unsavedDrafts.get(url));
  // A text area turns every line ending into LF.
  const lineEndings = [...new Set(content.match(/\r\n|\r|\n/g))];
  const isMixed = lineEndings.length > 1;
  const stored = content.replace(/\r\n?/g, "\n");
  const isSaved = !draft || draft.text === stored;
  useEffect(() => {
    if (isSaved) {
      unsavedDrafts.delete(url);
      setDraft((latest) => (latest === draft ? undefined : latest));
    } else {
      unsavedDrafts.set(url, draft);
    }
  }, [draft, isSaved]);

  async function write(text: string, condition: Variables) {
    const body = new Blob([text.replaceAll("\n", lineEndings[0] ?? "\n")]);
    const response = await sendChange("PUT", `${url}?immediate=true`, body, condition);
    // What was typed meanwhile is based on the version just written.
    setDraft((latest) => latest && { ...latest, etag: response.headers.get("ETag") ?? "" });
  }
  async function save() {
    if (isSaved) return;
    await write(draft.text, { "If-Match": draft.etag }).catch((error) => {
      if (!hasCode(error, "precondition_failed")) throw error;
      openDialog({
        title: "Overwrite",
        text: "The file has changed since you began to type. To keep that version, go back and discard your changes.",
        isDangerous: true,
        submit: () => write(draft.text, {}),
      });
    });
  }
  return (
    <>
      <textarea
        class="editor"
        aria-label="The file's text"
        spellcheck={false}
        autocapitalize="off"
        readOnly={isMixed}
        value={draft?.text ?? stored}
        onInput={({ currentTarget: { value } }) => setDraft((latest) => ({ text: value, etag: latest?.etag ?? etag }))}
      />
      <div class="actions pages">
        <span class="faint" role="status">
          {isMixed ? "Its lines end in different ways, so it cannot be edited here." : isSaved ? "Saved" : "Not saved"}
        </span>
        {!isSaved && <Action work={async () => setDraft(undefined)}>Discard my changes</Action>}
        <Action work={save} tone="primary">
          Save
        </Action>
      </div>
    </>
  );
}
