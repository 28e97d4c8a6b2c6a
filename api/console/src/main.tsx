// Signs in, and shows the page that the address names.

import "@xterm/xterm/css/xterm.css";
import "./style.css";

import { type ComponentType, render } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";

import { get, token } from "./api";
import { AccountPage } from "./pages/account";
import { AppPage, AppsPage } from "./pages/apps";
import { BatchPage, BatchesPage } from "./pages/batches";
import { EnvironmentPage, EnvironmentsPage } from "./pages/environments";
import { BuildPage, ImagesPage } from "./pages/images";
import { JobPage, JobsPage } from "./pages/jobs";
import { ReferencePage } from "./pages/reference";
import { RunPage } from "./pages/runs";
import { WorkersPage } from "./pages/workers";
import { type PageProps, parseAddress } from "./routing";
import type { Failure, Me } from "./types";
import { Empty, Heading } from "./ui/layout";
import { Problem, toFailure } from "./ui/problem";
import { Name } from "./ui/text";

interface Section {
  /** The entry of the menu that the section belongs to. */
  label: string;
  /** The page for an address without an id. */
  all: ComponentType<PageProps>;
  one?: ComponentType<PageProps>;
}

const SECTIONS = new Map<string, Section>([
  ["environments", { label: "Environments", all: EnvironmentsPage, one: EnvironmentPage }],
  ["runs", { label: "Environments", all: EnvironmentsPage, one: RunPage }],
  ["apps", { label: "Apps", all: AppsPage, one: AppPage }],
  ["batches", { label: "Batches", all: BatchesPage, one: BatchPage }],
  ["images", { label: "Images", all: ImagesPage }],
  ["builds", { label: "Images", all: ImagesPage, one: BuildPage }],
  ["jobs", { label: "Jobs", all: JobsPage, one: JobPage }],
  ["workers", { label: "Workers", all: WorkersPage }],
  ["account", { label: "Account", all: AccountPage, one: AccountPage }],
  ["api", { label: "API", all: ReferencePage }],
]);

function menuFor(me: Me) {
  if (me.app_id) return ["apps", "jobs", "api"];
  const work = me.project_id ? ["environments"] : ["environments", "apps"];
  return [...work, "batches", "images", "jobs", ...(me.operator ? ["workers"] : []), "account", "api"];
}

const Brand = () => (
  <>
    <img src="/console/icon.svg" alt="" width={22} height={22} />
    berm
  </>
);

const NotFoundPage = () => (
  <>
    <Heading title="Not found" />
    <Empty>This address names no page. Choose one from the menu.</Empty>
  </>
);

function SignIn({ failure, signIn }: { failure?: Failure; signIn: (token: string) => void }) {
  const input = useRef<HTMLInputElement>(null);
  useEffect(() => input.current?.focus(), []);
  function submit(event: Event) {
    event.preventDefault();
    signIn(input.current?.value.trim() ?? "");
  }
  return (
    <main>
      <form class="card sign-in" onSubmit={submit}>
        <h1 class="brand">
          <Brand />
        </h1>
        <p>
          Open the link that <code>berm dev</code> printed, or paste a token.
        </p>
        <Problem failure={failure} />
        <label class="field">
          Token
          <input ref={input} type="password" name="token" required pattern="\s*[!-~]+\s*" />
        </label>
        <button class="primary">Sign in</button>
      </form>
    </main>
  );
}

function SignedIn({ me, hash, signOut }: { me: Me; hash: string; signOut: () => void }) {
  const menu = menuFor(me);
  const { section = menu[0], ...address } = parseAddress(hash);
  const chosen = SECTIONS.get(section);
  const Page = (address.id ? chosen?.one : chosen?.all) ?? NotFoundPage;
  // The account's tabs take the place of an id.
  const page = section === "account" ? section : `${section}/${address.id}`;

  const main = useRef<HTMLElement>(null);
  useEffect(() => {
    document.title = `${chosen?.label ?? "Not found"} · berm`;
    // The keyboard goes on from the new page, unless that has taken the focus itself.
    if (!main.current?.contains(document.activeElement)) main.current?.focus({ preventScroll: true });
  }, [page]);
  return (
    <>
      <nav class="top" aria-label="Sections">
        <span class="brand">
          <Brand />
        </span>
        {menu.map((place) => (
          <a key={place} href={`#/${place}`} aria-current={SECTIONS.get(place)?.label === chosen?.label && "page"}>
            {SECTIONS.get(place)?.label}
          </a>
        ))}
        <span class="account">
          <Name text={me.account_name} />
          <button onClick={signOut}>Sign out</button>
        </span>
      </nav>
      <main ref={main} tabIndex={-1}>
        <Page key={page} me={me} {...address} />
      </main>
    </>
  );
}

function Console() {
  const [hash, setHash] = useState(location.hash);
  /** Undefined until the stored token has been tried. */
  const [me, setMe] = useState<Me | null>();
  const [failure, setFailure] = useState<Failure>();

  function signOut(cause?: Failure) {
    token.set(null);
    setMe(null);
    setFailure(cause);
  }
  async function signIn(given: string) {
    token.set(given);
    try {
      setMe(await get<Me>("/api/me"));
    } catch (error) {
      setMe(null);
      setFailure(toFailure(error));
    }
  }
  /** Returns whether the address had a token. */
  function followAddress() {
    const given = /^#token=([!-~]+)$/.exec(location.hash)?.[1];
    if (given) {
      history.replaceState(null, "", "#/");
      setMe(undefined);
      void signIn(given);
    }
    setHash(location.hash);
    return Boolean(given);
  }
  useEffect(() => {
    addEventListener("hashchange", followAddress);
    addEventListener("unauthenticated", () => signOut({ code: "", message: "The token is revoked or has expired." }));
    if (followAddress()) return;
    const stored = token.get();
    if (stored) void signIn(stored);
    else setMe(null);
  }, []);

  if (me === undefined) return null;
  return me ? <SignedIn me={me} hash={hash} signOut={() => signOut()} /> : <SignIn failure={failure} signIn={signIn} />;
}

render(<Console />, document.body);
