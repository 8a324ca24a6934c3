//! What `query --verify` makes of a fresh answer.

use std::fmt;

use serde_json::{Value, json};
use wire::PathRecord;

use crate::holder::Holder;
use crate::output::{path_json, path_text};
use crate::truth::Truth;

pub struct Verdict {
    pub ours: PathRecord,
    pub truth: Truth,
    pub holder: Holder,
    pub is_qos_off: bool,
}

impl Verdict {
    /// `None` unless a difference was found, or both the address and the path were checked.
    pub fn matches(&self) -> Option<bool> {
        if matches!(self.holder, Holder::Other(_)) || self.other_path().is_some() {
            return Some(false);
        }
        (self.truth.path.is_ok() && self.truth.is_direct && self.holder != Holder::Unconfirmed).then_some(true)
    }

    pub fn json(&self) -> Value {
        let address = match self.holder {
            Holder::Confirmed => "confirmed",
            Holder::Permanent => "permanent",
            Holder::Other(_) => "moved",
            Holder::Unconfirmed => "unconfirmed",
        };
        json!({
            "matches": self.matches(),
            "address": address,
            "direct": self.truth.is_direct,
            "path": self.truth.path.as_ref().ok().map(path_json),
            "error": self.truth.path.as_ref().err().map(|error| format!("{error:#}")),
        })
    }

    fn other_path(&self) -> Option<&PathRecord> {
        self.truth.path.as_ref().ok().filter(|path| path.essentials() != self.ours.essentials())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.holder, self.other_path(), &self.truth.path) {
            (Holder::Other(Some(gid)), ..) => {
                write!(out, "DIFFERS: the address has moved to {gid}; the kernel's neighbour entry is now mended")
            }
            (Holder::Other(None), ..) => write!(out, "DIFFERS: no port answers ARP for the address any more"),
            (_, Some(path), _) if self.is_qos_off && path.dlid == self.ours.dlid => write!(
                out,
                "DIFFERS from a fresh answer: {}; remove the setting `qos off`, since paths here depend on the service",
                path_text(path)
            ),
            (_, Some(path), _) => {
                write!(out, "DIFFERS from a fresh answer: {}; run `rdmaresolve flush`", path_text(path))
            }
            (.., Err(error)) => write!(out, "FAILED: {error:#}"),
            _ if !self.truth.is_direct => {
                write!(
                    out,
                    "NOT VERIFIED: a cache (our service or ibacm) stands before the SA; run as root to get past it"
                )
            }
            (Holder::Unconfirmed, ..) => write!(
                out,
                "NOT VERIFIED: that port does not answer for the address, which may have moved; run as root to ask by ARP"
            ),
            (Holder::Permanent, ..) => {
                write!(out, "matches a fresh answer, for the GID of a permanent neighbour entry")
            }
            (Holder::Confirmed, ..) => write!(out, "matches a fresh answer"),
        }
    }
}
