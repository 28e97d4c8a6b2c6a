//! The list of MCP tools, with the descriptions that a model reads.

const APP: &str = "An App's id.";
const ENVIRONMENT: &str = "An Environment's id.";
pub const SANDBOX: &str = "The id of an App or an Environment.";
const RUN: &str = "A Run's id.";

pub struct ToolSpec {
    pub name: &'static str,
    /// The OpenAPI operation that the tool calls. For a [`SANDBOX`] tool, this is the App's operation.
    pub operation_id: &'static str,
    /// Describes the tool's `id` argument. Empty if the tool has none.
    pub id_description: &'static str,
    pub description: &'static str,
}

pub const TOOLS: &[ToolSpec] = &[
    ToolSpec {
        name: "list_files",
        operation_id: "list_app_files",
        id_description: SANDBOX,
        description: "List a sandbox's files, except those that Git ignores.",
    },
    ToolSpec {
        name: "search_files",
        operation_id: "list_app_files",
        id_description: SANDBOX,
        description: "Search a sandbox's files for lines that contain the text `content` or match the \
            regular expression `pattern`.",
    },
    ToolSpec {
        name: "read_file",
        operation_id: "read_app_file",
        id_description: SANDBOX,
        description: "Read a text file of up to 1 MiB. To read part of a text file of any size, pass \
            `lines`. The result has the file's `etag`.",
    },
    ToolSpec {
        name: "edit_file",
        operation_id: "edit_app_file",
        id_description: SANDBOX,
        description: "Replace the text `old`, which must occur exactly once in a file, with `new`. Pass the \
            `etag` from read_file, write_file or the last edit_file, so that a file that has changed is refused.",
    },
    ToolSpec {
        name: "write_file",
        operation_id: "write_app_file",
        id_description: SANDBOX,
        description: "Create or replace a file. Missing parent folders are created.",
    },
    ToolSpec {
        name: "delete_file",
        operation_id: "delete_app_file",
        id_description: SANDBOX,
        description: "Delete a file.",
    },
    ToolSpec { name: "list_apps", operation_id: "list_apps", id_description: "", description: "List Apps." },
    ToolSpec {
        name: "create_app",
        operation_id: "create_app",
        id_description: "",
        description: "Create an App.",
    },
    ToolSpec {
        name: "delete_app",
        operation_id: "delete_app",
        id_description: APP,
        description: "Delete an App with all its files and commits.",
    },
    ToolSpec {
        name: "run_command",
        operation_id: "run_command",
        id_description: APP,
        description: "Run a Bash command in an App, and return its exit code and output.",
    },
    ToolSpec {
        name: "inspect_git",
        operation_id: "inspect_git",
        id_description: APP,
        description: "Show an App's uncommitted changes, or its history.",
    },
    ToolSpec {
        name: "create_commit",
        operation_id: "create_commit",
        id_description: APP,
        description: "Commit all of an App's changes, and back them up.",
    },
    ToolSpec {
        name: "list_commits",
        operation_id: "list_commits",
        id_description: APP,
        description: "List an App's commits, newest first.",
    },
    ToolSpec {
        name: "restore_commit",
        operation_id: "restore_commit",
        id_description: APP,
        description: "Commit any unsaved work, then restore an App's files to a commit.",
    },
    ToolSpec {
        name: "get_app",
        operation_id: "get_app",
        id_description: APP,
        description: "Read an App. Its `url` is its address in production.",
    },
    ToolSpec {
        name: "preview_app",
        operation_id: "open_preview",
        id_description: APP,
        description: "Start an App's dev server, and return a link to it for the user. Commands reach the server \
            at localhost:3000. If the result is a job that is still going, wait for that with get_job.",
    },
    ToolSpec {
        name: "read_logs",
        operation_id: "list_logs",
        id_description: APP,
        description: "Read the output of an App's installs, builds and servers, newest line first.",
    },
    ToolSpec {
        name: "deploy_app",
        operation_id: "create_deployment",
        id_description: APP,
        description: "Build a commit and publish it. By default, all changes are committed and deployed. If the \
            result is a job that is still going, wait for that with get_job.",
    },
    ToolSpec {
        name: "list_deployments",
        operation_id: "list_deployments",
        id_description: APP,
        description: "List an App's deployments, newest first.",
    },
    ToolSpec {
        name: "set_secret",
        operation_id: "put_secret",
        id_description: APP,
        description: "Set a Secret, which the App's servers get as the environment variable `name`. Running \
            servers restart.",
    },
    ToolSpec {
        name: "list_secrets",
        operation_id: "list_secrets",
        id_description: APP,
        description: "List the names of an App's Secrets.",
    },
    ToolSpec {
        name: "list_environments",
        operation_id: "list_environments",
        id_description: "",
        description: "List Environments.",
    },
    ToolSpec {
        name: "create_environment",
        operation_id: "create_environment",
        id_description: "",
        description: "Create an Environment. You can start Runs in the new Environment immediately.",
    },
    ToolSpec {
        name: "delete_environment",
        operation_id: "delete_environment",
        id_description: ENVIRONMENT,
        description: "Delete an Environment with its Runs and checkpoints. Its forks are not affected.",
    },
    ToolSpec {
        name: "create_run",
        operation_id: "create_run",
        id_description: ENVIRONMENT,
        description: "Run a Bash command as root in an Environment, and return the Run's exit code, output, \
            changed files and checkpoint. If the Run is still `queued` or `running` after 50 s, the call \
            returns and the Run continues: use get_run to wait for the result.",
    },
    ToolSpec {
        name: "list_runs",
        operation_id: "list_runs",
        id_description: ENVIRONMENT,
        description: "List an Environment's Runs, newest first.",
    },
    ToolSpec {
        name: "get_run",
        operation_id: "get_run",
        id_description: RUN,
        description: "Read a Run, or wait for it to end.",
    },
    ToolSpec {
        name: "get_run_output",
        operation_id: "get_run_output",
        id_description: RUN,
        description: "Read a Run's output, including what follows the first 64 KiB that get_run returns. For \
            long output, returns the 32 KiB that start at `offset`, and the last 32 KiB.",
    },
    ToolSpec {
        name: "get_run_diff",
        operation_id: "get_run_diff",
        id_description: RUN,
        description: "Read what a Run changed in /workspace, as a patch. Of a patch over 64 KiB, only the \
            start and the end are returned.",
    },
    ToolSpec {
        name: "get_diff",
        operation_id: "get_environment_diff",
        id_description: ENVIRONMENT,
        description: "Read all that has changed in /workspace since a checkpoint, as one patch. `from` is an id \
            from list_checkpoints. Of a patch over 64 KiB, only the start and the end are returned.",
    },
    ToolSpec {
        name: "start_process",
        operation_id: "spawn_process",
        id_description: ENVIRONMENT,
        description: "Start a process that goes on in the background, such as a server.",
    },
    ToolSpec {
        name: "list_processes",
        operation_id: "list_processes",
        id_description: ENVIRONMENT,
        description: "List the processes that were started with start_process.",
    },
    ToolSpec {
        name: "get_process",
        operation_id: "get_process",
        id_description: ENVIRONMENT,
        description: "Read a process, or wait for it to end.",
    },
    ToolSpec {
        name: "get_process_output",
        operation_id: "get_process_output",
        id_description: ENVIRONMENT,
        description: "Read what a process has printed so far on one stream. For long output, returns the 32 KiB \
            that start at `offset`, and the last 32 KiB.",
    },
    ToolSpec {
        name: "send_process_input",
        operation_id: "send_process_input",
        id_description: ENVIRONMENT,
        description: "Write `text` to the standard input of a process that was started with `stdin` or `pty`.",
    },
    ToolSpec {
        name: "signal_process",
        operation_id: "signal_process",
        id_description: ENVIRONMENT,
        description: "Send a signal to a process, for example to end it.",
    },
    ToolSpec {
        name: "open_port",
        operation_id: "create_port_link",
        id_description: ENVIRONMENT,
        description: "Make a private link with which the user can open a port of an Environment in a browser.",
    },
    ToolSpec {
        name: "cancel_run",
        operation_id: "cancel_run",
        id_description: RUN,
        description: "Cancel a Run.",
    },
    ToolSpec {
        name: "create_checkpoint",
        operation_id: "create_checkpoint",
        id_description: ENVIRONMENT,
        description: "Save an Environment's files as a checkpoint. A named checkpoint never expires.",
    },
    ToolSpec {
        name: "list_checkpoints",
        operation_id: "list_checkpoints",
        id_description: ENVIRONMENT,
        description: "List an Environment's checkpoints, newest first. Other tools take a checkpoint's id as \
            `snapshotId`.",
    },
    ToolSpec {
        name: "roll_back",
        operation_id: "roll_back",
        id_description: ENVIRONMENT,
        description: "Save an Environment's current files as a checkpoint, end its processes, and restore an \
            earlier checkpoint.",
    },
    ToolSpec {
        name: "fork_environment",
        operation_id: "fork_environment",
        id_description: ENVIRONMENT,
        description: "Create a new Environment from another Environment's current files, or from one of its \
            checkpoints.",
    },
    ToolSpec {
        name: "get_job",
        operation_id: "get_job",
        id_description: "A job's id.",
        description: "Read a job, or wait for the job to end. If another tool call takes too long, its error \
            gives the id of the job to pass here.",
    },
];

/// Pairs of a tool's name and a parameter of its operation that the tool does not offer.
pub const HIDDEN: &[[&str; 2]] = &[
    ["list_files", "content"],
    ["list_files", "pattern"],
    ["get_run_output", "follow"],
    ["get_process_output", "follow"],
];

/// The tools whose jobs can take longer than an MCP client waits.
pub const SLOW_JOBS: &[&str] = &["preview_app", "deploy_app"];
