// Reads an address of the form `#/SECTION/ID/TAB/ITEM`.

import type { Me } from "./types";

export interface PageProps {
  me: Me;
  /** Empty on a page that shows a list. */
  id: string;
  tab?: string;
  /** What the tab shows, such as a file's path. Anyone can put any text here, by sending the user a link. */
  item?: string;
}

/** An id and a tab become part of a request's path, so they can have nothing but an id's characters. */
const ADDRESS = /^(?:#\/?(\w+)?(?:\/(\w+))?(?:\/(\w+))?(?:\/([^/]+))?)?$/;

export function parseAddress(hash: string): Omit<PageProps, "me"> & { section?: string } {
  const notFound = { section: "not found", id: "" };
  const match = ADDRESS.exec(hash);
  if (!match) return notFound;
  const [, section, id = "", tab, item] = match;
  try {
    return { section, id, tab, item: item && decodeURIComponent(item) };
  } catch {
    return notFound;
  }
}
