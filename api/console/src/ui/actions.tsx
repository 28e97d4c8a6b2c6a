// Controls that make requests.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

import { change } from "../api";
import { openDialog, showFailure } from "./dialog";
import { announceChange } from "./live";

/** Runs one piece of work at a time, shows its failure, and then has the page load again. */
export function useWork() {
  const [isBusy, setBusy] = useState(false);
  async function perform(work: () => Promise<unknown>) {
    if (isBusy) return;
    setBusy(true);
    await work().catch(showFailure);
    setBusy(false);
    announceChange();
  }
  return { isBusy, perform };
}

interface ActionProps {
  work: () => Promise<unknown>;
  tone?: "primary" | "danger";
  children: ComponentChildren;
}

/** While it works it has `aria-disabled`, because a disabled button would lose the focus. */
export function Action({ work, tone, children }: ActionProps) {
  const { isBusy, perform } = useWork();
  const button = useRef<HTMLButtonElement>(null);
  useLayoutEffect(() => {
    const element = button.current;
    // The work may remove the button, as cancelling a job does. The keyboard then goes on from the page.
    return () => {
      if (document.activeElement === element) element?.closest("main")?.focus({ preventScroll: true });
    };
  }, []);
  return (
    <button ref={button} type="button" class={tone} aria-disabled={isBusy} onClick={() => perform(work)}>
      {children}
    </button>
  );
}

interface DeleteProps {
  path: string;
  verb?: string;
  afterwards?: () => void;
  /** Says what goes. */
  children: ComponentChildren;
}

export function DeleteButton({ path, verb = "Delete", afterwards, children }: DeleteProps) {
  const submit = () => change("DELETE", path).then(afterwards);
  return (
    <button class="danger" onClick={() => openDialog({ title: verb, text: children, isDangerous: true, submit })}>
      {verb}
    </button>
  );
}

interface CommandBoxProps {
  label: string;
  verb: string;
  send: (text: string) => Promise<unknown>;
  /** Further controls, before the button. */
  children?: ComponentChildren;
}

/** A box for text of any number of lines. Enter sends it. */
export function CommandBox({ label, verb, send, children }: CommandBoxProps) {
  const [text, setText] = useState("");
  const form = useRef<HTMLFormElement>(null);
  const { isBusy, perform } = useWork();
  function sendOnEnter(event: KeyboardEvent) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.current?.requestSubmit();
  }
  function submit(event: Event) {
    event.preventDefault();
    const typed = String(new FormData(form.current ?? undefined).get("command"));
    void perform(() => send(typed).then(() => setText("")));
  }
  return (
    <form class="command" ref={form} onSubmit={submit}>
      <textarea
        name="command"
        required
        aria-label={label}
        placeholder={`${label}. Shift-Enter adds a line`}
        spellcheck={false}
        autocapitalize="off"
        rows={Math.min(12, text.split("\n").length)}
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
        onKeyDown={sendOnEnter}
      />
      {children}
      <button class="primary" aria-disabled={isBusy}>
        {verb}
      </button>
    </form>
  );
}
