// The name of an App, Environment or Project that a row gives only by its id.

import { get } from "../api";
import { useLive } from "./live";
import { Name } from "./text";

const ROUTES = { app: "/api/apps", environment: "/v1/environments", project: "/v1/projects" };

/** By path. Many rows of a page often name the same resource, and they share one request. */
const pendingRequests = new Map<string, Promise<{ name: string | null }>>();

function read(path: string) {
  const request =
    pendingRequests.get(path) ?? get<{ name: string | null }>(path).finally(() => pendingRequests.delete(path));
  pendingRequests.set(path, request);
  return request;
}

/** Shows the id until the name has loaded, and also if the resource has been deleted. */
export function ResourceName({ kind, id }: { kind: keyof typeof ROUTES; id: string }) {
  const path = `${ROUTES[kind]}/${id}`;
  const { data } = useLive(path, () => read(path), 0);
  return data?.name ? <Name text={data.name} /> : <code>{id}</code>;
}
