//! Which paths may last: those with their partition's one SL, and its best rate and MTU.
//!
//! A slower path may be so for a passing reason, and if it lasted it would throttle connections. Where
//! the SL varies, the routing engine sets it for each pair, and a few samples cannot speak for the rest.

use wire::PathRecord;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UsualPath {
    Uniform { sl: u8, mtu: Option<u32>, rate: Option<f64> },
    Mixed,
}

impl UsualPath {
    pub fn of(path: &PathRecord) -> Self {
        Self::Uniform { sl: path.sl(), mtu: path.mtu_bytes(), rate: path.rate_gbps() }
    }

    pub fn with(self, path: &PathRecord) -> Self {
        match self {
            Self::Uniform { sl, mtu, rate } if sl == path.sl() => {
                let rate = if path.rate_gbps() > rate { path.rate_gbps() } else { rate };
                Self::Uniform { sl, mtu: mtu.max(path.mtu_bytes()), rate }
            }
            _ => Self::Mixed,
        }
    }

    pub fn admits(self, path: &PathRecord) -> bool {
        self == Self::of(path)
    }
}
