// Shows what went wrong, and what to do next.

import { Refusal } from "../api";
import type { Failure } from "../types";
import { prose } from "./text";

const TRY_LATER = "Try again in a moment. If this goes on, tell whoever runs this installation.";

/** By error code. The other codes' messages say what to change. */
const ADVICE: Record<string, string> = {
  not_found: "It may have been deleted, or your token may not reach it.",
  forbidden: "Sign in with a token for the whole account.",
  precondition_failed: "Copy your changes, reload the page, and apply them again.",
  revision_conflict: "Something has changed its files since this page was drawn. Look at the history again.",
  environment_busy: "Wait for its Run to end, or cancel the Run.",
  deployment_unsettled: "Wait for the deploy to end, or cancel it under Jobs.",
  limit_reached: "Delete what you no longer need, or ask for a higher limit. Account shows what you use.",
  platform_balance_insufficient: "Ask whoever runs this installation for more credit.",
  storage_full: "Delete some of its files, and try again.",
  out_of_memory: "Use less memory, or create an Environment with more.",
  timed_out: "Run it again with a longer time limit.",
  build_failed: "Fix the cause that its output shows, and try again.",
  preview_failed: "Fix the cause that its output shows, and try again.",
  rate_limited: TRY_LATER,
  database_unavailable: TRY_LATER,
  store_unavailable: TRY_LATER,
  execution_unavailable: TRY_LATER,
  capacity_unavailable: TRY_LATER,
  internal_error: TRY_LATER,
};

export function toFailure(error: unknown): Failure {
  if (error instanceof Refusal) return error.failure;
  // This is how `fetch` fails.
  if (error instanceof TypeError) return { code: "", message: "berm does not answer. Check your connection." };
  return { code: "", message: error instanceof Error ? error.message : String(error) };
}

export function Problem({ failure }: { failure?: Failure | null }) {
  if (!failure) return null;
  return (
    <div class="problem" role="alert">
      <p>
        {prose(failure.message)} {ADVICE[failure.code]}
      </p>
      {failure.detail && <pre tabIndex={0}>{failure.detail}</pre>}
    </div>
  );
}
