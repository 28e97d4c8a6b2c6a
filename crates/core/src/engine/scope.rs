//! The resources that a token may access. The SQL function `in_scope` tests a sandbox against a scope.

use berm_types::id::AccountId;

#[derive(Debug, Clone)]
pub struct Scope {
    pub account_id: AccountId,
    /// The id of the one Project or App, if the scope is not the whole account.
    pub within: Option<String>,
}

impl Scope {
    pub fn of(account: &AccountId) -> Self {
        Self { account_id: account.clone(), within: None }
    }

    /// The namespace of idempotency keys.
    pub fn name(&self) -> &str {
        self.within.as_deref().unwrap_or(self.account_id.as_str())
    }

    /// The id of the Project or App, if the scope is narrowed to one with that type of id.
    pub fn narrowed_to<T: std::str::FromStr>(&self) -> Option<T> {
        self.within.as_ref()?.parse().ok()
    }
}
