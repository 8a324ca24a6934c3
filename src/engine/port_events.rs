//! Which events of a local port void its paths, and when.

use std::time::Duration;

use wire::Moment;

/// A port hears of a change while the SM is still applying it, so the SA may give old answers for
/// a moment. Paths are voided on the event, and again after this long.
pub const SETTLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// The port went up or down, or has a new LID, GID, pkey table or SM.
    PortChanged,
    /// No more events will come.
    DeviceLost,
}

/// `kind` is an `enum ibv_event_type`.
pub fn effect_of(kind: u32) -> Effect {
    const DEVICE_FATAL: u32 = 8;
    const PORT_ACTIVE: u32 = 9;
    const SM_CHANGE: u32 = 13;
    /// The only sign of an SM restart that mlx4 and mlx5 give.
    const CLIENT_REREGISTER: u32 = 17;
    const GID_CHANGE: u32 = 18;
    match kind {
        DEVICE_FATAL => Effect::DeviceLost,
        PORT_ACTIVE..=SM_CHANGE | CLIENT_REREGISTER | GID_CHANGE => Effect::PortChanged,
        _ => Effect::None,
    }
}

/// Whether this host's ports have changed lately.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ports {
    #[default]
    Settled,
    SettlingUntil(Moment),
}

impl Ports {
    /// Call after each reading of the events. True if all paths are void as of now.
    pub fn check(&mut self, has_changed: bool, now: Moment) -> bool {
        match *self {
            _ if has_changed => *self = Self::SettlingUntil(now + SETTLE),
            Self::SettlingUntil(end) if now >= end => *self = Self::Settled,
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MS, START};

    #[test]
    fn only_events_of_the_port_or_its_sm_count() {
        let with = |effect| (0..24).filter(|&kind| effect_of(kind) == effect).collect::<Vec<_>>();
        assert_eq!(with(Effect::PortChanged), [9, 10, 11, 12, 13, 17, 18]);
        assert_eq!(with(Effect::DeviceLost), [8]);
    }

    #[test]
    fn a_change_voids_paths_at_once_and_again_when_it_has_settled() {
        let mut ports = Ports::default();
        let checks = [(0, false), (1, true), (500, false), (501, false), (502, false)];
        let voided = checks.map(|(ms, has_changed)| ports.check(has_changed, START + ms * MS));
        assert_eq!(voided, [false, true, false, true, false]);
    }
}
