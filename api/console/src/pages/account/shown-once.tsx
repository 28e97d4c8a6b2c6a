import { openDialog } from "../../ui/dialog";

/** Shows a secret that the API returns only once. */
export function showOnce(title: string, secret: string | null) {
  // A request that had to be sent again gets its answer without the secret.
  const text = secret ? (
    <>
      Copy it now. It is not shown again.
      <input
        class="secret"
        aria-label={title}
        readOnly
        value={secret}
        onFocus={(event) => event.currentTarget.select()}
      />
    </>
  ) : (
    "The connection broke, and the secret was lost with it. Delete this entry, and make another."
  );
  openDialog({ title, text });
}
