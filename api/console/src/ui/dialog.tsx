// Dialogs that ask for a confirmation or for a few values.

import { type ComponentChildren, render } from "preact";
import { useId, useState } from "preact/hooks";

import type { Failure, Variables } from "../types";
import { announceChange } from "./live";
import { Problem, toFailure } from "./problem";
import { prose } from "./text";

export interface Field {
  label: string;
  /** The default is one line of text. A checkbox's value is empty unless it is ticked. */
  kind?: "lines" | "password" | "number" | "checkbox";
  /** Makes the field a menu. Each pair is a value and its label. */
  choices?: [string, string][];
  value?: string;
  isOptional?: boolean;
  hint?: string;
  /** The field of the request that gets the value, if an error may name it. */
  sentAs?: string;
  /** The range of a number. */
  min?: number;
  max?: number;
  isReadOnly?: boolean;
}

interface Question {
  title: string;
  text?: ComponentChildren;
  /** By the names under which `submit` gets their values. */
  fields?: Record<string, Field>;
  /** The label of the button that submits. The default is the title. */
  verb?: string;
  isDangerous?: boolean;
  /** If this fails, the dialog stays open with the error and all that was typed. */
  submit?: (values: Variables) => Promise<unknown>;
}

export function openDialog(question: Question) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = question.title;
  dialog.addEventListener("close", () => {
    render(null, dialog);
    dialog.remove();
  });
  render(<Form {...question} close={() => dialog.close()} />, dialog);
  dialog.showModal();
}

export const showFailure = (error: unknown) =>
  openDialog({ title: "That did not work", text: <Problem failure={toFailure(error)} /> });

/** Splits what was typed as a list, at commas and white space. */
export const splitList = (text: string) => text.split(/[\s,]+/).filter(Boolean);

/** The API's errors begin with a field of the request, such as `env.NAME`. The user knows only its label. */
function withLabel(failure: Failure, fields: Record<string, Field>): Failure {
  const field = Object.values(fields).find(({ sentAs }) => sentAs && failure.message.startsWith(`\`${sentAs}`));
  return field ? { ...failure, message: failure.message.replace(/^`.*?` /s, `“${field.label}” `) } : failure;
}

function Form({ title, text, fields = {}, verb, isDangerous, submit, close }: Question & { close: () => void }) {
  const [isBusy, setBusy] = useState(false);
  const [failure, setFailure] = useState<Failure>();
  async function send(form: HTMLFormElement) {
    const entered = new FormData(form);
    setBusy(true);
    try {
      await submit?.(Object.fromEntries(Object.keys(fields).map((name) => [name, String(entered.get(name) ?? "")])));
      close();
    } catch (error) {
      if (form.isConnected) setFailure(withLabel(toFailure(error), fields));
      else showFailure(error);
    }
    setBusy(false);
    announceChange();
  }
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        if (!isBusy) void send(event.currentTarget);
      }}
    >
      <h2>{title}</h2>
      <div class="text">{text}</div>
      {Object.entries(fields).map(([name, field]) => (
        <Input key={name} name={name} {...field} />
      ))}
      <Problem failure={failure} />
      <div class="actions">
        <button type="button" onClick={close}>
          {submit && !isBusy ? "Back" : "Close"}
        </button>
        {submit && (
          <button class={isDangerous ? "danger" : "primary"} aria-disabled={isBusy}>
            {isBusy ? "Working…" : (verb ?? title)}
          </button>
        )}
      </div>
    </form>
  );
}

function Input({
  name,
  label,
  kind,
  choices,
  value,
  isOptional,
  hint,
  min,
  max,
  isReadOnly,
}: Field & { name: string }) {
  const hintId = `hint-${name}-${useId()}`;
  const common = { name, required: !isOptional && kind !== "checkbox", "aria-describedby": hint && hintId };
  const control = choices ? (
    <select {...common}>
      {choices.map(([choice, choiceLabel]) => (
        <option key={choice} value={choice} selected={choice === value}>
          {choiceLabel}
        </option>
      ))}
    </select>
  ) : kind === "lines" ? (
    <textarea {...common} defaultValue={value} rows={4} spellcheck={false} autocapitalize="off" />
  ) : kind === "checkbox" ? (
    <input {...common} type="checkbox" defaultChecked={Boolean(value)} />
  ) : (
    <input
      {...common}
      type={(kind ?? "text") as "text"}
      defaultValue={value}
      min={min}
      max={max}
      readOnly={isReadOnly}
      autocomplete="off"
      autocapitalize="off"
    />
  );
  return (
    <div class="field">
      <label class={kind}>
        {isOptional && !choices ? `${label} (optional)` : label}
        {control}
      </label>
      {hint && <small id={hintId}>{prose(hint)}</small>}
    </div>
  );
}
