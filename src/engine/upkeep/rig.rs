//! One port's upkeep with a table and an SA that answers at once, for the unit tests.

use std::time::Duration;

use fastrand::Rng;
use tables::Lifetime;
use wire::mad::{SaReply, SaRequest};
use wire::{Moment, PKey, PathRecord};
use zerocopy::IntoBytes;

use super::{Pacer, PortFacts, Upkeep};
use crate::fixtures::{Host, MS, SERVICE_TTL, START, SUBNET, attachment, gid, record, served_key};
use crate::judge::{Need, Verdict};
use crate::sa_client::SaError;

/// Where a MAD has these.
const STRIDE: usize = 45;
const DATA: usize = 56;
const NO_RECORDS: u16 = 0x0300;

pub struct Sa {
    pub paths: Vec<PathRecord>,
    /// Port 4420 then has an SL of its own.
    pub qos_is_on: bool,
    pub top_lid: u16,
    pub drops: fn(&SaRequest) -> bool,
}

impl Sa {
    /// With peers 2 to 9.
    pub fn new() -> Self {
        Self { paths: (2..10).map(record).collect(), qos_is_on: false, top_lid: 9, drops: |_| false }
    }

    pub fn answer(&self, request: SaRequest) -> Result<SaReply, SaError> {
        let mut mad = request.encode(0);
        match request {
            _ if (self.drops)(&request) => return Err(SaError::Silent),
            SaRequest::ClassPortInfo => mad[DATA + 7] = if self.qos_is_on { 0x40 } else { 0 },
            SaRequest::Switch(_) => mad[DATA + 10..][..2].copy_from_slice(&self.top_lid.to_be_bytes()),
            SaRequest::Path(query) => {
                let path = self.paths.iter().find(|path| path.dgid == query.ends.dgid);
                let mut path = *path.ok_or(SaError::Refused(NO_RECORDS))?;
                if self.qos_is_on && query.service.and_then(|service| service.port()) == Some(4420) {
                    path.qos_class_sl = 5.into();
                }
                mad.splice(DATA.., path.as_bytes().iter().copied());
            }
            SaRequest::AllPaths(..) => {
                mad[STRIDE] = size_of::<PathRecord>() as u8 / 8;
                mad.splice(DATA.., self.paths.as_bytes().iter().copied());
            }
            SaRequest::Link(_) | SaRequest::Subscribe(_) | SaRequest::Unsubscribe(_) => {}
        }
        Ok(SaReply(mad))
    }
}

/// It reads the QoS bit only in surveys, until its `ttl` is set.
pub fn upkeep(host: &Host, pkeys: &[PKey]) -> Upkeep {
    let partitions = pkeys.iter().map(|&pkey| (pkey, attachment())).collect();
    let port = PortFacts {
        name: "port".into(),
        gid: gid(1),
        subnet: SUBNET,
        partitions,
        hears_traps: true,
        rate_gbps: Some(100.0),
        qos_ports: None,
    };
    Upkeep::new(port, Pacer::new(Duration::MAX / 4, SERVICE_TTL, false, Rng::with_seed(1)), &host.own, START - MS)
}

pub struct Rig {
    pub host: Host,
    pub upkeep: Upkeep,
    pub sa: Sa,
    pub now: Moment,
}

impl Rig {
    pub fn new(sa: Sa) -> Self {
        let host = Host::service();
        Self { upkeep: upkeep(&host, &[PKey::DEFAULT]), host, sa, now: START }
    }

    /// A second after the start, by when so small a fabric's table has been fetched.
    pub fn settled(sa: Sa) -> Self {
        let mut rig = Self::new(sa);
        rig.run_to(1);
        rig
    }

    /// Runs until so many seconds after the start. Returns the requests, and the second in which each was sent.
    pub fn run_to(&mut self, seconds: u32) -> Vec<(u64, SaRequest)> {
        let (end, mut sent) = (START + 1000 * seconds * MS, Vec::new());
        while self.upkeep.next_due() <= end {
            let asked_at = self.now.max(self.upkeep.next_due()) + MS;
            self.now = asked_at + MS;
            let request = self.upkeep.take_due(&self.host.own, asked_at).unwrap();
            self.upkeep.hear(&self.host.own, request, asked_at, self.sa.answer(request), self.now);
            sent.push((asked_at.since(START).as_secs(), request));
        }
        self.now = self.now.max(end);
        sent
    }

    pub fn lifetime(&self, peer: u16) -> Option<Lifetime> {
        self.host.own.get(&served_key(peer)).map(|entry| entry.lifetime)
    }

    /// Whether a route to the peer would be had without the SA.
    pub fn serves(&self, peer: u16) -> bool {
        self.host.beat(self.now);
        let verdict = self.host.evidence().judge(&served_key(peer), Need::Connection, self.now, self.now);
        matches!(verdict, Verdict::Use(_) | Verdict::Probe(_))
    }
}

/// The seconds in which such requests were sent.
pub fn when(sent: &[(u64, SaRequest)], is_wanted: impl Fn(&SaRequest) -> bool) -> Vec<u64> {
    sent.iter().filter(|(_, request)| is_wanted(request)).map(|&(second, _)| second).collect()
}

pub fn is_survey(request: &SaRequest) -> bool {
    *request == SaRequest::ClassPortInfo
}

pub fn is_sample(request: &SaRequest) -> bool {
    matches!(request, SaRequest::Path(_))
}
