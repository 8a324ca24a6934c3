//! The user's and the service's path tables, and the rules for trusting what is in them.

use std::time::Duration;

use once_cell::race::OnceBox;
use rustix::process::{Uid, geteuid};

use super::{Resolver, Source};
use crate::cache::files::{Location, TableFile, Unusable};
use crate::cache::requests::Request;
use crate::cache::{Claim, Entry, Kind, PathTable};
use drivers::clock;
use drivers::sys::descriptor::FileId;
use wire::Moment;
use wire::{Endpoints, PathKey, PathRecord};

/// How often misses look for a table that has appeared or been replaced.
const RECHECK: Duration = Duration::from_secs(1);
const LONGEST_TURN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub record: PathRecord,
    pub source: Source,
    pub(super) expires: Moment,
}

/// Neither is mapped before the first miss on a port with an SA.
#[derive(Default)]
pub struct Paths {
    user: OnceBox<PathTable>,
    system: OnceBox<PathTable>,
}

impl Paths {
    #[inline]
    pub fn user(&self) -> Option<&PathTable> {
        self.user.get()
    }
}

/// Which files the tables show.
#[derive(Default)]
pub struct Files {
    user: Option<FileId>,
    system: Option<FileId>,
    checked: Option<(Uid, Moment)>,
}

/// The duty to ask for a key and to report back.
#[derive(Clone, Copy)]
pub struct Turn {
    key: PathKey,
    claim: Option<Claim>,
    /// When the key was made. The reply is void if anything has changed since.
    keyed_at: Moment,
}

impl Turn {
    /// Asking although someone else may be.
    pub fn unclaimed(key: PathKey, keyed_at: Moment) -> Self {
        Self { key, claim: None, keyed_at }
    }
}

pub enum Next {
    Use(Found),
    Ask(Turn),
    Wait,
}

impl Resolver {
    #[inline(always)]
    pub(super) fn cached_path(&self, key: &PathKey, now: Moment) -> Option<Found> {
        let watched_until = self.freshness.watched(now)?;
        let (user, peer) = (self.paths.user()?, key.ends.dgid);
        let system = self.paths.system.get();
        if let Some(system) = system
            && let Some(found) = self.served_path(system, *key, user.peer_changed_at(peer), now, watched_until)
        {
            return Some(found);
        }
        let entry = user.get(&self.user_key(key))?;
        let trapped = if let Some(system) = system { system.changed_at(peer) } else { Moment::PAST };
        let changed = user.changed_at(peer).max(trapped).max(self.freshness.ports_changed());
        usable(entry, Kind::User, changed, now, watched_until.min(entry.asked_at + self.settings.ttl))
    }

    /// The service hears the same port events and removes what they void, so its entries stand once it
    /// has checked in after ours. It stores a general key only where QoS is off.
    #[inline(never)]
    fn served_path(
        &self,
        system: &PathTable,
        key: PathKey,
        changed: Moment,
        now: Moment,
        limit: Moment,
    ) -> Option<Found> {
        let ports_changed = self.freshness.ports_changed();
        let checked_at = Some(system.checked_at()).filter(|&checked_at| checked_at > ports_changed)?;
        let limit = limit.min(system.vouched_until()).min(checked_at + self.settings.ttl);
        [key.without_qos(), key].iter().find_map(|key| usable(system.get(key)?, Kind::System, changed, now, limit))
    }

    #[inline(always)]
    fn user_key(&self, key: &PathKey) -> PathKey {
        if self.settings.qos_off { key.without_qos() } else { *key }
    }

    /// Decides who asks for a key that has just missed.
    pub(super) fn next_step(&self, key: PathKey, keyed_at: Moment) -> Next {
        let now = clock::now();
        let claim = self.paths.user().map(|table| table.claim(&self.user_key(&key), now));
        let turn = Turn { key, claim: claim.flatten(), keyed_at };
        // The last asker may have finished since the miss.
        if let Some(found) = self.cached_path(&key, now) {
            self.end_turn(turn, None);
            return Next::Use(found);
        }
        if matches!(claim, Some(None)) {
            return Next::Wait;
        }
        // The kernel will ask the service. If our report of a failure was lost, it would get the same path.
        if self.service_keeps_failed_path(&key, now) {
            let _ = Request::Refetch(key.ends).send(&self.settings.service_dir);
        }
        Next::Ask(turn)
    }

    fn service_keeps_failed_path(&self, key: &PathKey, now: Moment) -> bool {
        self.paths.system.get().zip(self.paths.user()).is_some_and(|(system, user)| {
            let mut entries = [key.without_qos(), *key].into_iter().filter_map(|key| system.get(&key));
            entries.any(|entry| now < entry.expires && entry.asked_at <= user.peer_changed_at(key.ends.dgid))
        })
    }

    pub(super) fn is_being_asked(&self, key: &PathKey, now: Moment) -> bool {
        self.paths.user().is_some_and(|table| table.is_claimed(&self.user_key(key), now))
    }

    /// Keeps others waiting for this turn's reply, but not for long.
    pub(super) fn extend_turn(&self, turn: &mut Turn, now: Moment) {
        if let (Some(table), Some(claim)) = (self.paths.user(), &mut turn.claim)
            && now < turn.keyed_at + LONGEST_TURN
        {
            table.renew(claim, now);
        }
    }

    /// Stores the SA's reply, if there was one, and lets the next asker in.
    pub(super) fn end_turn(&self, turn: Turn, reply: Option<PathRecord>) {
        let Some(table) = self.paths.user() else { return };
        if let Some(record) = reply.filter(|_| turn.keyed_at > self.freshness.ports_changed()) {
            let entry = Entry { record, asked_at: turn.keyed_at, expires: turn.keyed_at + self.settings.ttl };
            table.put(&self.user_key(&turn.key), entry);
        }
        if let Some(claim) = turn.claim {
            table.release(claim);
        }
    }

    /// Voids the peer's paths for this user, and has the service look again.
    pub(super) fn distrust(&self, ends: Endpoints) {
        if let Some(table) = self.paths.user() {
            table.note_peer_change(ends.dgid);
        }
        if self.paths.system.get().is_some() {
            let _ = Request::Refetch(ends).send(&self.settings.service_dir);
        }
    }

    pub(super) fn follow_change_of_user(&self, files: &mut Files) {
        if files.checked.is_some_and(|(known, _)| known != geteuid()) {
            self.attach_tables(files);
        }
    }

    pub(super) fn attach_tables(&self, files: &mut Files) {
        let (user, now) = (geteuid(), clock::coarse());
        if files.checked.is_some_and(|(known, at)| known == user && now < at + RECHECK) {
            return;
        }
        let is_new_user = files.checked.replace((user, now)).is_none_or(|(known, _)| known != user);

        let location = Location::user(&self.settings.table_dir);
        // A process that has dropped its privileges must let go of the table that it had.
        if let Err(cause) = show(&self.paths.user, &mut files.user, location.open_or_create())
            && is_new_user
        {
            log::warn!("{}: {cause}; paths stay private to this process", location.path().display());
            files.user = None;
            let _ = PathTable::private(Kind::User).and_then(|table| install(&self.paths.user, table));
        }

        let location = Location::system(&self.settings.service_dir);
        match show(&self.paths.system, &mut files.system, location.open()) {
            Ok(()) | Err(Unusable::Missing) => {}
            Err(cause) => log::warn!("{}: {cause}; it is ignored", location.path().display()),
        }
    }
}

/// The entry, if it was asked for after `changed` and neither it nor `limit` has run out.
#[inline(always)]
fn usable(entry: Entry, kind: Kind, changed: Moment, now: Moment, limit: Moment) -> Option<Found> {
    let expires = entry.expires.min(limit);
    (entry.asked_at > changed && now < expires).then_some(Found {
        record: entry.record,
        source: Source::Table(kind),
        expires,
    })
}

fn show(
    place: &OnceBox<PathTable>,
    shown: &mut Option<FileId>,
    file: Result<TableFile, Unusable>,
) -> Result<(), Unusable> {
    let file = file?;
    if *shown != Some(file.id) {
        install(place, file.map()?)?;
        *shown = Some(file.id);
    }
    Ok(())
}

fn install(place: &OnceBox<PathTable>, table: PathTable) -> std::io::Result<()> {
    match (place.set(Box::new(table)), place.get()) {
        (Err(table), Some(current)) => current.replace(*table),
        _ => Ok(()),
    }
}
