// Tables, and the controls that narrow them.

import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";

import { getPage } from "../api";
import type { Variables } from "../types";
import { Empty } from "./layout";
import { useLive } from "./live";
import { Problem } from "./problem";
import { inWords } from "./text";

const SEARCH_DELAY_MS = 250;

/** By heading. The column `Actions` holds buttons. */
export type Columns<Row> = Record<string, (row: Row) => ComponentChildren>;

interface TableProps<Row> {
  columns: Columns<Row>;
  /** A row keeps its focus and selection for as long as this stays the same. */
  idOf: (row: Row) => string | number;
  empty: string;
}

export const byId = (row: { id: string }) => row.id;

export function Table<Row>({ rows, columns, idOf, empty }: TableProps<Row> & { rows: Row[] }) {
  if (rows.length === 0) return <Empty>{empty}</Empty>;
  return (
    <div class="card scroll">
      <table>
        <thead>
          <tr>
            {Object.keys(columns).map((heading) => (
              <th key={heading} scope="col" data-heading={heading}>
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={idOf(row)}>
              {Object.entries(columns).map(([heading, cell]) => (
                <td key={heading} data-heading={heading}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

interface LiveTableProps<Row> extends TableProps<Row> {
  path: string;
  query?: Variables;
  seconds?: number;
}

/** Loads and draws one page of a list, so its cost does not grow with the list. */
export function LiveTable<Row>(props: LiveTableProps<Row>) {
  return <Pages key={JSON.stringify([props.path, props.query])} {...props} />;
}

function Pages<Row>({ path, query, seconds, ...table }: LiveTableProps<Row>) {
  /** The cursors that have led to the present page. */
  const [cursors, setCursors] = useState<string[]>([]);
  const cursor = cursors.at(-1) ?? "";
  const { data, failure } = useLive(cursor, () => getPage<Row>(path, { ...query, cursor }), seconds);
  const next = data?.next;
  return (
    <>
      <Problem failure={failure} />
      {data ? <Table rows={data.rows} {...table} /> : !failure && <p class="faint loading">Loading…</p>}
      {(next || cursor) && (
        <div class="actions pages">
          <span class="faint">Page {cursors.length + 1}</span>
          <button aria-disabled={!cursor} onClick={() => setCursors(cursors.slice(0, -1))}>
            Previous
          </button>
          <button aria-disabled={!next} onClick={() => next && setCursors([...cursors, next])}>
            Next
          </button>
        </div>
      )}
    </>
  );
}

/** Reports its text once the typing has paused. */
export function Search({ label, onSearch }: { label: string; onSearch: (text: string) => void }) {
  const timer = useRef(0);
  function reportSoon(text: string) {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => onSearch(text.trim()), SEARCH_DELAY_MS);
  }
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      maxLength={200}
      onInput={(event) => reportSoon(event.currentTarget.value)}
    />
  );
}

interface FilterProps {
  /** Names what is chosen, such as `status`. */
  label: string;
  choices: string[];
  /** For the choices that need other words than their own. */
  labels?: Variables;
  /** Gets the empty string for "any". */
  onChoose: (choice: string) => void;
}

export const Filter = ({ label, choices, labels, onChoose }: FilterProps) => (
  <select aria-label={`Filter by ${label}`} onChange={(event) => onChoose(event.currentTarget.value)}>
    <option value="">Any {label}</option>
    {choices.map((choice) => (
      <option key={choice} value={choice}>
        {labels?.[choice] ?? inWords(choice)}
      </option>
    ))}
  </select>
);
