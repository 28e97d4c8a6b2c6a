// The frame of a page: its heading, its facts and its tabs.

import { type ComponentChildren, Fragment } from "preact";

import { addressOf } from "./text";

type Parent = { children?: ComponentChildren };

/** The children are its buttons. */
export const Heading = ({ title, children }: { title: ComponentChildren } & Parent) => (
  <header>
    <h1>{title}</h1>
    <div class="actions">{children}</div>
  </header>
);

export const Subheading = ({ title, children }: { title: ComponentChildren } & Parent) => (
  <div class="subheading">
    <h2>{title}</h2>
    <div class="actions">{children}</div>
  </div>
);

export const Empty = ({ children }: Parent) => <p class="empty">{children}</p>;

/** A fact without a value is left out. */
export function Facts({ of }: { of: Record<string, ComponentChildren> }) {
  const known = Object.entries(of).filter(([, value]) => value || value === 0);
  return (
    <dl class="facts">
      {known.map(([term, value]) => (
        <div key={term}>
          <dt>{term}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

interface TabsProps {
  place: string[];
  /** The label of the tab to show, in lower case. The default is the first. */
  wanted?: string;
  tabs: Record<string, ComponentChildren>;
}

export function Tabs({ place, wanted, tabs }: TabsProps) {
  const labels = Object.keys(tabs);
  const chosen = labels.find((label) => label.toLowerCase() === wanted) ?? labels[0];
  return (
    <>
      <nav class="tabs" aria-label="Tabs">
        {labels.map((label) => (
          <a key={label} href={addressOf([...place, label.toLowerCase()])} aria-current={label === chosen && "page"}>
            {label}
          </a>
        ))}
      </nav>
      <Fragment key={chosen}>{tabs[chosen]}</Fragment>
    </>
  );
}
