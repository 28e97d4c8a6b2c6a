// Parts of a page that follow the API's state for as long as they are shown.

import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";

import type { Failure } from "../types";
import { Problem, toFailure } from "./problem";

/** Makes every live part load again. */
export const announceChange = () => dispatchEvent(new Event("changed"));

interface Loaded<T> {
  source: string;
  data?: T;
  failure?: Failure;
}

/**
 * Calls `load` every so many seconds, and after each change that the user makes. With 0 seconds, it does only the
 * latter. `source` names what `load` reads: when it changes, the earlier data is dropped.
 */
export function useLive<T>(source: string, load: () => Promise<T>, seconds = 2) {
  const [loaded, setLoaded] = useState<Loaded<T>>({ source });
  useEffect(() => {
    let newestRequest = 0;
    let timer = 0;
    let data: T | undefined;
    async function refresh() {
      const request = ++newestRequest;
      clearTimeout(timer);
      let failure: Failure | undefined;
      try {
        const fresh = data !== undefined && document.hidden ? data : await load();
        if (request === newestRequest) data = fresh;
      } catch (error) {
        failure = toFailure(error);
      }
      if (request !== newestRequest) return;
      setLoaded({ source, data, failure });
      if (seconds > 0) timer = setTimeout(refresh, seconds * 1000);
    }
    addEventListener("changed", refresh);
    void refresh();
    return () => {
      newestRequest++;
      clearTimeout(timer);
      removeEventListener("changed", refresh);
    };
  }, [source, seconds]);
  return loaded.source === source ? loaded : { source };
}

interface Props<T> {
  source: string;
  load: () => Promise<T>;
  seconds?: number;
  children: (data: T) => ComponentChildren;
}

export function Live<T>({ source, load, seconds, children }: Props<T>) {
  const { data, failure } = useLive(source, load, seconds);
  return (
    <>
      <Problem failure={failure} />
      {data !== undefined ? children(data) : !failure && <p class="faint loading">Loading…</p>}
    </>
  );
}
