//! What the service must learn from an SA before it can vouch for anything: whether QoS is on,
//! whether traps will come, and how large the subnet is.

use std::time::Duration;

use crate::sa::client::SaError;
use drivers::clock;
use wire::Lid;
use wire::Moment;
use wire::Subnet;
use wire::mad::{SaReply, SaRequest, trap};

pub const TRAPS: [u16; 4] = [trap::PATHS_INVALID, trap::PATHS_RECOMPUTED, trap::PORT_APPEARED, trap::PORT_VANISHED];
/// In case the SM lost our subscriptions without a port event.
const RESUBSCRIBE: Duration = Duration::from_secs(3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// It has one request out at a time.
pub struct Survey {
    subnet: Subnet,
    recheck: Duration,
    hears_traps: bool,
    pub qos_is_on: Option<bool>,
    /// Since when traps have been sure to reach us.
    pub subscribed_at: Option<Moment>,
    pub ports: Option<u32>,
    /// Whether every question has been answered at least once.
    pub is_complete: bool,
    resubscribe_at: Moment,
    /// What to ask next and when. `None` while a request is out.
    next: Option<(SaRequest, Moment)>,
    pause: Duration,
}

impl Survey {
    /// After an SM restart every node does this, so a large fabric spreads it out.
    pub fn new(subnet: Subnet, recheck: Duration, hears_traps: bool, ports: Option<u32>) -> Self {
        let delay = Duration::from_millis(ports.unwrap_or(0).into()).mul_f64(fastrand::f64());
        Self {
            subnet,
            recheck,
            hears_traps,
            qos_is_on: None,
            subscribed_at: None,
            ports,
            is_complete: false,
            resubscribe_at: Moment::PAST,
            next: Some((SaRequest::ClassPortInfo, clock::now() + delay)),
            pause: Duration::from_millis(500),
        }
    }

    pub fn next_due(&self) -> Moment {
        self.next.map_or(Moment::NEVER, |(_, due)| due)
    }

    pub fn take_due(&mut self, now: Moment) -> Option<SaRequest> {
        self.next.take_if(|(_, due)| *due <= now).map(|(request, _)| request)
    }

    pub fn hear(&mut self, request: SaRequest, result: Result<SaReply, SaError>, now: Moment) {
        let jittered = |span: Duration| now + span.mul_f64(0.5 + fastrand::f64() / 2.0);
        if let Err(SaError::Silent | SaError::Busy) = result {
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            self.next = Some((request, jittered(self.pause)));
            return;
        }
        let next = self.after(request, result.ok(), now);
        self.is_complete |= next.is_none();
        self.next = Some(next.map_or_else(|| (SaRequest::ClassPortInfo, jittered(self.recheck)), |next| (next, now)));
    }

    /// Takes a reply, or a refusal, and picks the next question.
    fn after(&mut self, request: SaRequest, reply: Option<SaReply>, now: Moment) -> Option<SaRequest> {
        match request {
            SaRequest::ClassPortInfo => {
                self.qos_is_on = reply.and_then(|reply| reply.qos_is_on());
                if self.hears_traps && now >= self.resubscribe_at {
                    self.resubscribe_at = now + RESUBSCRIBE.mul_f64(1.0 + fastrand::f64());
                    return Some(SaRequest::Subscribe(TRAPS[0]));
                }
            }
            // Few SMs send the first two traps, so only the last two must be granted.
            SaRequest::Subscribe(trap::PORT_APPEARED | trap::PORT_VANISHED) if reply.is_none() => {
                self.subscribed_at = None
            }
            SaRequest::Subscribe(granted) => match TRAPS.iter().skip_while(|&&trap| trap != granted).nth(1) {
                Some(&trap) => return Some(SaRequest::Subscribe(trap)),
                None => self.subscribed_at = self.subscribed_at.or(Some(now)),
            },
            SaRequest::Link(_) => match reply.and_then(|reply| reply.far_end_of_link()) {
                Some(switch) => return Some(SaRequest::Switch(switch)),
                None => self.estimate(None),
            },
            _ => self.estimate(reply.and_then(|reply| reply.top_lid())),
        }
        self.ports.is_none().then(|| SaRequest::Link(Lid((self.subnet.lid as u16).into())))
    }

    /// Without a switch to ask, our own LID is a random draw from those in use.
    fn estimate(&mut self, top: Option<Lid>) {
        let Subnet { lid, sm_lid, lmc } = self.subnet;
        self.ports = Some(top.map_or(2 * lid.max(sm_lid), |top| lid.max(top.get().into())) >> lmc);
    }
}
