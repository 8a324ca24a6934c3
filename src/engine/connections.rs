//! What the end of a connection attempt says about its path.

use tables::{PathTable, Sighting};
use wire::{Endpoints, Moment, PathRecord, cm_event};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lesson {
    /// The peer checked that the request was for its own GID.
    Confirmed,
    /// The path, or the address that led to it, may be wrong.
    Blamed,
}

impl Lesson {
    /// Notes it in the user's table. The event may have been fetched long after it came, so the peer counts as
    /// seen when the connection `began`.
    pub fn note(self, table: &PathTable, ends: &Endpoints, path: Option<&PathRecord>, began: Moment, now: Moment) {
        match (self, path) {
            (Self::Confirmed, Some(path)) => {
                table.note_sighting(ends, path, Sighting { at: began, is_there: true }, now)
            }
            (Self::Confirmed, None) => {}
            (Self::Blamed, _) => table.note_peer_change(ends.dgid, now),
        }
    }
}

/// `status` is the event's: for a reject, the CM's reason.
pub fn lesson_of(event: u32, status: i32, is_datagram: bool) -> Option<Lesson> {
    /// The peer's program refused.
    const CONSUMER: i32 = 28;
    /// Invalid GID, LID, SL, traffic class, hop limit and rate.
    const BAD_PATH: std::ops::RangeInclusive<i32> = 12..=17;
    const BAD_MTU: i32 = 26;
    const BAD_FLOW_LABEL: i32 = 32;
    match (event, status) {
        // A datagram request names no GID, so whoever has the LID answers it.
        (cm_event::ESTABLISHED | cm_event::CONNECT_RESPONSE, 0) | (cm_event::REJECTED, CONSUMER) if !is_datagram => {
            Some(Lesson::Confirmed)
        }
        (cm_event::REJECTED, reason) if BAD_PATH.contains(&reason) || [BAD_MTU, BAD_FLOW_LABEL].contains(&reason) => {
            Some(Lesson::Blamed)
        }
        // A positive status is a datagram peer's refusal.
        (cm_event::UNREACHABLE | cm_event::CONNECT_ERROR, ..0) => Some(Lesson::Blamed),
        // That includes reason 8, "nobody listens", which any host at that LID would give before it looks at the GID.
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Host, SECOND, START, key, record};

    #[test]
    fn a_confirmation_is_a_sighting_from_its_start_and_blame_voids_the_peer() {
        let (table, ends, now) = (Host::library().own, key(9).ends, START + 5 * SECOND);
        Lesson::Confirmed.note(&table, &ends, Some(&record(9)), START, now);
        assert!(table.sighting(&ends, &record(9), now).is_some_and(|seen| seen.is_there && seen.at <= START));
        assert_eq!(table.changed_at(&ends), Moment::PAST);
        Lesson::Blamed.note(&table, &ends, None, START, now);
        assert_eq!(table.changed_at(&ends), now);
    }

    #[test]
    fn only_reasons_that_blame_the_path_void_it() {
        let blaming: Vec<_> =
            (0..40).filter(|&reason| lesson_of(cm_event::REJECTED, reason, false) == Some(Lesson::Blamed)).collect();
        assert_eq!(blaming, [12, 13, 14, 15, 16, 17, 26, 32]);
        assert_eq!(lesson_of(cm_event::UNREACHABLE, -110, true), Some(Lesson::Blamed));
        assert_eq!(lesson_of(cm_event::UNREACHABLE, 1, true), None);
    }

    #[test]
    fn only_an_answer_from_the_right_gid_confirms() {
        assert_eq!([8, 28].map(|reason| lesson_of(cm_event::REJECTED, reason, false)), [None, Some(Lesson::Confirmed)]);
        assert_eq!([false, true].map(|udp| lesson_of(cm_event::ESTABLISHED, 0, udp)), [Some(Lesson::Confirmed), None]);
    }
}
