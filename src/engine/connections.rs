//! What the end of a connection attempt says about its path.

use wire::cm_event;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lesson {
    /// The peer checked that the request was for its own GID.
    Confirmed,
    /// The path, or the address that led to it, may be wrong.
    Blamed,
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
