// E2B's JavaScript SDK, against a berm that the tests in tests/e2e have started.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { CommandExitError, FilesystemEventType, Sandbox, TimeoutError } from "e2b";

// With any of these unset, the SDK would send its requests to E2B's own hosts.
for (const variable of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN"]) {
  assert.match(process.env[variable] ?? "", /^(http:\/\/)?127\.0\.0\.1:/);
}

const metadata = { "a key": "a&b=100%" };
const sandbox = await Sandbox.create({ metadata, envs: { OF_SANDBOX: "one" } });
after(() => sandbox.kill());

test("commands have two streams, an exit code, input and a timeout", async () => {
  const result = await sandbox.commands.run("echo $USER $OF_SANDBOX; sudo id -u >&2");
  assert.deepEqual([result.stdout, result.stderr], ["user one\n", "0\n"]);
  await assert.rejects(
    sandbox.commands.run("exit 3"),
    (error) => error instanceof CommandExitError && error.exitCode === 3,
  );
  await assert.rejects(sandbox.commands.run("sleep 100", { timeoutMs: 500 }), TimeoutError);

  const cat = await sandbox.commands.run("cat", { background: true, stdin: true });
  assert.ok((await sandbox.commands.list()).some(({ pid }) => pid === cat.pid));
  await sandbox.commands.sendStdin(cat.pid, "héllo");
  await sandbox.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).stdout, "héllo");
});

test("a terminal can be resized", async () => {
  let printed = "";
  const onData = (/** @type {Uint8Array} */ bytes) => void (printed += Buffer.from(bytes).toString());
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData });
  await sandbox.pty.resize(terminal.pid, { cols: 100, rows: 30 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(printed, /30 100/);
});

test("files are written, watched, listed and read", async () => {
  await sandbox.files.makeDir("notes");
  /** @type {import("e2b").FilesystemEvent[]} */
  const events = [];
  const watcher = await sandbox.files.watchDir("notes", (event) => void events.push(event));
  await sandbox.files.write([
    { path: "notes/ä b", data: "text" },
    { path: "notes/bytes", data: new Uint8Array([0, 255]).buffer },
  ]);
  const listed = (await sandbox.files.list("notes")).map(({ name, size, owner }) => [name, size, owner]);
  assert.deepEqual(listed, [
    ["bytes", 2, "user"],
    ["ä b", 4, "user"],
  ]);
  assert.deepEqual([...(await sandbox.files.read("notes/bytes", { format: "bytes" }))], [0, 255]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("notes/ä b"))).text(), "text");
  assert.equal(await sandbox.files.exists("absent"), false);

  while (events.length === 0) await new Promise((resolve) => setTimeout(resolve, 50));
  assert.deepEqual([events[0].name, events[0].type], ["ä b", FilesystemEventType.CREATE]);
  await watcher.stop();
});

test("a sandbox is paused, listed, resumed and forked", async () => {
  await sandbox.files.write("state", "kept");
  assert.equal(await sandbox.pause(), true);
  assert.equal(await sandbox.isRunning(), false);
  const found = await Sandbox.list({ query: { metadata, state: ["running", "paused"] } }).nextItems();
  assert.deepEqual(
    found.map(({ sandboxId, state }) => [sandboxId, state]),
    [[sandbox.sandboxId, "paused"]],
  );

  const resumed = await Sandbox.connect(sandbox.sandboxId);
  await resumed.setTimeout(600_000);
  const [fork] = await resumed.fork();
  assert.ok(fork instanceof Sandbox);
  assert.equal(await fork.files.read("state"), "kept");
  await fork.kill();
  assert.equal(await fork.isRunning(), false);
});
