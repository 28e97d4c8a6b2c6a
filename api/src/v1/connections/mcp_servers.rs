use std::collections::BTreeMap;

use berm_types::connections::{McpServer, McpServerForm};
use berm_types::failure::Failure;

use super::{Definition, Form, required};
use crate::http::check;

impl Form for McpServerForm {
    type Settings = McpServer;

    fn complete(&self, old: Option<Definition<McpServer>>) -> Result<Definition<McpServer>, Failure> {
        let (name, mut server, credentials) = match old {
            Some(old) => (Some(old.name), old.settings, old.secrets),
            None => (None, McpServer { command: None, args: Vec::new(), url: None }, BTreeMap::new()),
        };
        if self.command.is_some() || self.url.is_some() {
            if self.url.is_some() {
                server.args.clear();
            }
            server.command = self.command.clone();
            server.url = self.url.clone();
        }
        server.args = self.args.clone().unwrap_or(server.args);
        let credentials = self.credentials.clone().unwrap_or(credentials);
        super::check_size("credentials", &credentials)?;
        match (&server.command, &server.url) {
            (Some(command), None) => {
                check::line("command", command, 1000)?;
                check::require(
                    server.args.iter().map(|arg| arg.len() + 1).sum::<usize>() <= 4 << 10,
                    "args",
                    "must take at most 4 KiB",
                )?;
                check::variables("credentials", &credentials)?;
            }
            (None, Some(url)) => {
                check::url("url", url, &["http", "https"])?;
                check::require(server.args.is_empty(), "args", "needs a `command`")?;
                check::headers("credentials", &credentials)?;
            }
            _ => return Err(Failure::invalid("Give either `command` or `url`.")),
        }
        Ok(Definition { name: required("name", &self.name, name)?, settings: server, secrets: credentials })
    }
}

super::connection_routes!(
    McpServerForm, McpServer, "/v1/environments/{id}/mcp-servers", "/v1/environments/{id}/mcp-servers/{serverId}",
    create_mcp_server list_mcp_servers get_mcp_server change_mcp_server delete_mcp_server
);
