//! Finds the user that a process runs as.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Prepare, Role};
use berm_protocol::files::RefusalKind;

#[derive(Debug, PartialEq)]
pub struct Identity {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    pub home: String,
    /// Whether set-id programs, such as `sudo`, work for this user.
    pub may_gain_privileges: bool,
}

impl Identity {
    pub fn for_process(exec: &Exec, sandbox: &Prepare) -> Result<Self> {
        let own = &sandbox.user;
        if let Some(wanted) = exec.user.as_ref().filter(|wanted| **wanted != own.name) {
            return Self::find(wanted).with_context(|| describe_unknown(wanted));
        }
        let (uid, name) = match exec.role {
            Role::Server => (server_id(own.id), "server".into()),
            Role::User | Role::UserWithServerAccess => (own.id, own.name.clone()),
        };
        let home = own.home.clone();
        Ok(Self { name, uid, gid: own.id, groups: Vec::new(), home, may_gain_privileges: false })
    }

    /// Refuses the request if there is no such user.
    pub fn require(wanted: &str) -> Result<Self> {
        let unknown =
            || RefusalKind::UnknownUser.because(format!("There is no user {wanted:?} in /etc/passwd."));
        Ok(Self::find(wanted).ok_or_else(unknown)?)
    }

    fn find(wanted: &str) -> Option<Self> {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| fs::read(path).unwrap_or_default());
        look_up(wanted, &String::from_utf8_lossy(&passwd), &String::from_utf8_lossy(&group))
    }

    /// Makes a path absolute. A relative path, and one that begins with `~`, start at the user's home folder.
    pub fn absolute_path(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        let joined = Path::new("/").join(&self.home).join(path.strip_prefix("~").unwrap_or(path));
        // This drops `.` and a final slash.
        joined.components().collect()
    }
}

/// The owner of a file.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// Takes the value of `COPY --chown`, in which an id without a group is also the group's id.
    pub fn named(wanted: &str) -> Result<Self> {
        if let Some(id) = parse_id(wanted) {
            return Ok(Self { uid: id, gid: id });
        }
        let user = Identity::find(wanted).with_context(|| describe_unknown(wanted))?;
        Ok(Self { uid: user.uid, gid: user.gid })
    }
}

fn describe_unknown(wanted: &str) -> String {
    match wanted.split_once(':') {
        Some((user, group)) => {
            format!("there is no user {user:?} in /etc/passwd, or no group {group:?} in /etc/group")
        }
        None => format!("there is no user {wanted:?} in /etc/passwd"),
    }
}

/// Finds `user` or `user:group`, each by name or else by id, in the contents of `/etc/passwd` and `/etc/group`.
fn look_up(wanted: &str, passwd: &str, group: &str) -> Option<Identity> {
    let (wanted_user, wanted_group) = wanted.split_once(':').unwrap_or((wanted, ""));
    let users = || passwd.lines().filter_map(parse_user);
    let by_name = users().find(|user| user.name == wanted_user);
    let listed = by_name.or_else(|| users().find(|user| wanted_user.parse() == Ok(user.uid)));
    let mut user = listed.or_else(|| unlisted_user(wanted_user))?;
    if wanted_group.is_empty() {
        user.groups = group.lines().filter_map(|line| id_if_member(line, &user.name)).collect();
    } else {
        let by_name = group
            .lines()
            .find_map(|line| line.strip_prefix(wanted_group)?.strip_prefix(':')?.split(':').nth(1));
        user.gid = parse_id(by_name.unwrap_or(wanted_group))?;
    }
    Some(user)
}

/// As in Docker, root and plain ids need no entry in `/etc/passwd`.
fn unlisted_user(wanted: &str) -> Option<Identity> {
    match wanted {
        "root" | "0" => parse_user("root:x:0:0::/root"),
        id => parse_user(&format!("{id}:x:{id}:0::/")),
    }
}

fn parse_user(line: &str) -> Option<Identity> {
    let fields: Vec<_> = line.split(':').collect();
    let [name, _password, uid, gid, _comment, home, ..] = fields[..] else { return None };
    Some(Identity {
        name: name.into(),
        uid: parse_id(uid)?,
        gid: parse_id(gid)?,
        groups: Vec::new(),
        home: home.into(),
        may_gain_privileges: true,
    })
}

fn id_if_member(line: &str, user: &str) -> Option<u32> {
    let fields: Vec<_> = line.trim_end().split(':').collect();
    let [_name, _password, id, members] = fields[..] else { return None };
    parse_id(id).filter(|_| members.split(',').any(|member| member == user))
}

/// To the kernel, the largest id means "leave the id as it is", which would keep the process root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// The id of an App's servers, given that of its own user.
pub fn server_id(own_id: u32) -> u32 {
    own_id + 1
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PASSWD: &str =
        "broken\n5:x:7:7::/five:/bin/sh\nada:x:5:6:Ada:/home/ada:/bin/sh\nodd:x:4294967295:0::/:\n";

    #[test]
    fn a_user_is_found_by_name_before_id_and_has_its_groups() {
        let ada = look_up("ada", PASSWD, "sudo:x:27:adam,ada\nstaff:x:50:adam\n").unwrap();
        assert_eq!((ada.uid, ada.gid, ada.groups, &*ada.home), (5, 6, vec![27], "/home/ada"));
        assert_eq!(look_up("5", PASSWD, "").unwrap().uid, 7);
        assert_eq!(look_up("7", PASSWD, "").unwrap().name, "5");
        assert_eq!(look_up("odd", PASSWD, ""), None);
    }

    #[test]
    fn an_id_needs_no_entry_and_a_named_group_replaces_the_users_own() {
        let ids = |wanted| {
            look_up(wanted, PASSWD, "sudo:x:27:ada\nstaff:x:50:\n")
                .map(|user| (user.uid, user.gid, user.groups))
        };
        assert_eq!(ids("1001"), Some((1001, 0, vec![])));
        assert_eq!(ids("ada:staff"), Some((5, 50, vec![])));
        assert_eq!(ids("1001:9"), Some((1001, 9, vec![])));
        assert_eq!(ids("ada:nobody"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_the_files_hold_only_the_wanted_user_is_found(passwd in "([a1]?:[1:]{0,9}\n){0,4}", group in "[a1:,\n]{0,20}") {
            prop_assert!(look_up("a", &passwd, &group).is_none_or(|user| user.name == "a"));
        }
    }
}
