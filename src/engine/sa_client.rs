//! Requests to the SA from first try to outcome. It does no I/O and reads no clock.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tables::SaTiming;
use wire::Moment;
use wire::mad::{MadHeader, Notice, Redirect, SaReply, SaRequest, method, status};
use wire::{Gid, PKey};

use crate::routes::TransactionId;
use crate::window::LONGEST_REPLY;

const TRIES: u32 = 3;
/// It doubles with each try.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel gives up reassembling a table after this long.
const BULK_TIMEOUT: Duration = Duration::from_secs(40);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// The kernel reports a timeout itself, but not a failure to send.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MadAddress {
    pub lid: u16,
    pub sl: u8,
    pub queue_pair: u32,
    pub qkey: u32,
    pub pkey_index: u16,
    /// Set if the packet has a GRH.
    pub gid: Option<Gid>,
}

#[derive(Debug)]
pub struct Packet {
    pub address: MadAddress,
    pub mad: Vec<u8>,
    /// Set when this is our own request, handed back unanswered.
    pub timed_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SaError {
    #[error("the SA does not answer")]
    Silent,
    #[error("the SA is busy")]
    Busy,
    #[error("the SA refused with status {0:#06x}")]
    Refused(u16),
}

#[derive(Debug)]
pub enum SaEvent {
    Done { request: SaRequest, query: Option<TransactionId>, asked_at: Moment, result: Result<SaReply, SaError> },
    Trap(Notice),
}

struct Exchange {
    request: SaRequest,
    /// Set for a path query of the route engine's, which decides about resending it.
    query: Option<TransactionId>,
    tries: u32,
    transaction: u32,
    sent_at: Moment,
    /// When to send it if it is queued, or to give up on this try if it is in flight.
    due: Moment,
}

pub struct SaClient {
    sa: MadAddress,
    redirected: Option<MadAddress>,
    pkeys: Vec<PKey>,
    queue: VecDeque<Exchange>,
    in_flight: Vec<Exchange>,
    acknowledgements: Vec<Packet>,
    /// Its `recent` is how long replies take, other than tables.
    timing: SaTiming,
    transaction: u32,
    random: Rng,
}

impl SaClient {
    pub fn new(sa: MadAddress, pkeys: Vec<PKey>, mut random: Rng) -> Self {
        Self {
            sa,
            redirected: None,
            pkeys,
            queue: VecDeque::new(),
            in_flight: Vec::new(),
            acknowledgements: Vec::new(),
            timing: SaTiming::default(),
            transaction: random.u32(..),
            random,
        }
    }

    pub fn submit(&mut self, request: SaRequest, query: Option<TransactionId>) {
        self.queue.push_back(Exchange {
            request,
            query,
            tries: 0,
            transaction: 0,
            sent_at: Moment::PAST,
            due: Moment::PAST,
        });
    }

    pub fn cancel(&mut self, query: TransactionId) {
        self.queue.retain(|exchange| exchange.query != Some(query));
        self.in_flight.retain(|exchange| exchange.query != Some(query));
    }

    /// Whether a reply with this transaction ID is still wanted.
    pub fn awaits(&self, transaction: u32) -> bool {
        self.in_flight.iter().any(|exchange| exchange.transaction == transaction)
    }

    /// How far behind the SA seems to be, by its latest replies and by the requests that still await one.
    pub fn delay(&self, now: Moment) -> Duration {
        let awaited = self.in_flight.iter().filter(|exchange| !exchange.request.is_bulk());
        awaited.map(|exchange| now.since(exchange.sent_at)).fold(self.timing.recent, Duration::max)
    }

    /// Gives up on every request.
    pub fn clear(&mut self) {
        self.queue.clear();
        self.in_flight.clear();
    }

    /// When there is next something to do, if no packet comes.
    pub fn next_due(&self) -> Moment {
        self.in_flight.iter().chain(&self.queue).map(|exchange| exchange.due).min().unwrap_or(Moment::NEVER)
    }

    /// A packet, and how long the kernel should wait for its reply.
    pub fn next_to_send(&mut self, now: Moment) -> Option<(Packet, Duration)> {
        if let Some(packet) = self.acknowledgements.pop() {
            return Some((packet, Duration::ZERO));
        }
        let index = self.queue.iter().position(|exchange| exchange.due <= now)?;
        let exchange = self.queue.remove(index)?;
        let timeout = if exchange.request.is_bulk() {
            BULK_TIMEOUT
        } else {
            exchange.query.map_or(TIMEOUT * (1 << exchange.tries), |_| LONGEST_REPLY)
        };
        self.transaction = self.transaction.wrapping_add(1);
        let mad = exchange.request.encode(self.transaction);
        let due = now + timeout + GRACE;
        self.in_flight.push(Exchange {
            tries: exchange.tries + 1,
            transaction: self.transaction,
            sent_at: now,
            due,
            ..exchange
        });
        Some((Packet { address: self.redirected.unwrap_or(self.sa), mad, timed_out: false }, timeout))
    }

    pub fn receive(&mut self, packet: Packet, now: Moment) -> Option<SaEvent> {
        let (header, reply) = (MadHeader::parse(&packet.mad)?, SaReply(packet.mad));
        if header.method == method::REPORT {
            let address = MadAddress { qkey: self.sa.qkey, ..packet.address };
            self.acknowledgements.push(Packet { address, mad: reply.acknowledgement(), timed_out: false });
            return reply.notice().map(SaEvent::Trap);
        }
        let index = self.in_flight.iter().position(|exchange| exchange.transaction == header.transaction.get())?;
        let exchange = self.in_flight.swap_remove(index);
        if !packet.timed_out && !exchange.request.is_bulk() {
            self.timing.note_delay(now.since(exchange.sent_at));
        }
        match header.status.get() {
            _ if packet.timed_out => self.retry(exchange, SaError::Silent, now),
            code if code & status::REDIRECT != 0 => {
                self.redirected = reply.redirect().map(|redirect| self.follow(&redirect));
                self.retry(exchange, SaError::Refused(code), now)
            }
            code if code & status::BUSY != 0 || code == status::NO_RESOURCES => {
                self.retry(exchange, SaError::Busy, now)
            }
            0 => Some(exchange.done(Ok(reply))),
            code => Some(exchange.done(Err(SaError::Refused(code)))),
        }
    }

    pub fn expire(&mut self, now: Moment) -> Vec<SaEvent> {
        let late: Vec<_> = self.in_flight.extract_if(.., |exchange| exchange.due <= now).collect();
        late.into_iter().filter_map(|exchange| self.retry(exchange, SaError::Silent, now)).collect()
    }

    /// Backs off with jitter, so that nodes that failed together do not return together.
    fn retry(&mut self, exchange: Exchange, error: SaError, now: Moment) -> Option<SaEvent> {
        if error == SaError::Silent {
            self.redirected = None;
        }
        // An unanswered table may still have cost the SA its time, so the pacer decides about it.
        let is_redirected = matches!(error, SaError::Refused(_));
        if exchange.tries >= TRIES
            || exchange.request.is_bulk() && error == SaError::Silent
            || exchange.query.is_some() && !is_redirected
        {
            return Some(exchange.done(Err(error)));
        }
        let due = now + (FIRST_BACKOFF * (1 << exchange.tries)).mul_f64(0.5 + self.random.f64() / 2.0);
        self.queue.push_back(Exchange { due, ..exchange });
        None
    }

    /// A field that is zero keeps its old value.
    fn follow(&self, redirect: &Redirect) -> MadAddress {
        let pkey_index = self.pkeys.iter().position(|pkey| pkey.same_partition(redirect.pkey) && !pkey.is_unused());
        MadAddress {
            lid: if redirect.lid == 0 { self.sa.lid } else { redirect.lid },
            sl: redirect.sl,
            queue_pair: if redirect.queue_pair == 0 { self.sa.queue_pair } else { redirect.queue_pair },
            qkey: if redirect.qkey == 0 { self.sa.qkey } else { redirect.qkey },
            pkey_index: pkey_index.map_or(self.sa.pkey_index, |index| index as u16),
            gid: Some(redirect.gid).filter(|&gid| gid != Gid::ZERO).or(self.sa.gid),
        }
    }
}

impl Exchange {
    fn done(self, result: Result<SaReply, SaError>) -> SaEvent {
        SaEvent::Done { request: self.request, query: self.query, asked_at: self.sent_at, result }
    }
}

/// OpenSM is never busy and never redirects, so the lab cannot produce these.
#[cfg(test)]
mod tests {
    use super::*;

    const SA: MadAddress = MadAddress { lid: 1, sl: 0, queue_pair: 1, qkey: 0x8001_0000, pkey_index: 0, gid: None };

    fn asking(count: u16) -> SaClient {
        let mut client = SaClient::new(SA, vec![PKey::DEFAULT, PKey::new(0x0005)], Rng::with_seed(1));
        (0..count).for_each(|trap| client.submit(SaRequest::Subscribe(trap), None));
        client
    }

    fn send(client: &mut SaClient) -> (Packet, Moment) {
        let now = client.next_due();
        (client.next_to_send(now).unwrap().0, now)
    }

    fn reply(mut packet: Packet, status: u16) -> Packet {
        packet.mad[3] |= method::RESPONSE;
        packet.mad[4..6].copy_from_slice(&status.to_be_bytes());
        packet.mad[8..12].copy_from_slice(b"agnt");
        packet
    }

    #[test]
    fn replies_are_matched_by_the_low_half_of_their_id() {
        let mut client = asking(100);
        let mut sent: Vec<_> = std::iter::from_fn(|| client.next_to_send(Moment::PAST)).collect();
        let event = client.receive(reply(sent.remove(5).0, 0), Moment::PAST);
        assert!(matches!(event, Some(SaEvent::Done { request: SaRequest::Subscribe(5), result: Ok(_), .. })));
    }

    #[test]
    fn the_delay_is_the_latest_replys_or_a_longer_wait() {
        let (mut client, at) = (asking(2), |seconds| Moment::PAST + Duration::from_secs(seconds));
        let first = client.next_to_send(at(0)).unwrap().0;
        client.next_to_send(at(2));
        client.receive(reply(first, 0), at(3));
        assert_eq!([3, 9].map(|now| client.delay(at(now)).as_secs()), [3, 7]);
    }

    #[test]
    fn one_quick_reply_does_not_show_that_a_slow_sa_has_recovered() {
        let (mut client, at) = (asking(2), |seconds| Moment::PAST + Duration::from_secs(seconds));
        for (sent, answered) in [(0, 4), (4, 4)] {
            let request = client.next_to_send(at(sent)).unwrap().0;
            client.receive(reply(request, 0), at(answered));
        }
        assert_eq!(client.delay(at(4)).as_secs(), 3);
    }

    #[test]
    fn busy_backs_off_further_each_time_then_fails() {
        let (mut client, mut pauses) = (asking(1), Vec::new());
        let outcome = loop {
            let (packet, now) = send(&mut client);
            if let Some(event) = client.receive(reply(packet, status::BUSY), now) {
                break event;
            }
            assert!(client.next_to_send(now).is_none());
            pauses.push(client.next_due().since(now));
        };
        assert!(matches!(outcome, SaEvent::Done { result: Err(SaError::Busy), .. }));
        assert!(pauses.len() == 2 && pauses[0] >= FIRST_BACKOFF && pauses.is_sorted());
    }

    #[test]
    fn a_redirect_is_followed_until_its_target_falls_silent() {
        let mut client = asking(1);
        let (packet, now) = send(&mut client);
        let mut redirect = reply(packet, status::REDIRECT);
        redirect.mad[56..].fill(0);
        redirect.mad[56 + 24..56 + 40].copy_from_slice(&[0, 0x30, 0, 0, 0, 9, 0x80, 0x05, 0, 0, 0, 7, 0, 0, 0, 0]);
        assert!(client.receive(redirect, now).is_none());

        let (packet, _) = send(&mut client);
        assert_eq!(packet.address, MadAddress { lid: 9, sl: 3, queue_pair: 7, pkey_index: 1, ..SA });
        assert!(client.expire(client.next_due()).is_empty());
        assert!(client.receive(reply(packet, 0), now).is_none(), "a late reply belongs to no try");
        assert_eq!(send(&mut client).0.address, SA);
    }

    /// How long the kernel is to wait for each try, if each meets this fate.
    fn tries(request: SaRequest, query: Option<TransactionId>, fate: impl Fn(Packet) -> Packet) -> Vec<u64> {
        let (mut client, mut waits) = (asking(0), Vec::new());
        client.submit(request, query);
        loop {
            let now = client.next_due();
            let (packet, wait) = client.next_to_send(now).unwrap();
            assert_eq!(client.next_due(), now + wait + GRACE);
            waits.push(wait.as_secs());
            if client.receive(fate(packet), now + wait).is_some() {
                return waits;
            }
            let pause = client.next_due().since(now + wait);
            let longest = FIRST_BACKOFF * (1 << waits.len());
            assert!((longest / 2..=longest).contains(&pause), "{pause:?}");
        }
    }

    #[test]
    fn a_request_is_tried_three_times_but_not_a_silent_table_nor_the_route_engines_query() {
        let (table, query) = (SaRequest::AllPaths(Gid::ZERO, None), Some(TransactionId(1)));
        let silent = |packet| Packet { timed_out: true, ..packet };
        let answered = |status| move |packet| reply(packet, status);
        assert_eq!(tries(SaRequest::ClassPortInfo, None, silent), [1, 2, 4]);
        assert_eq!(tries(SaRequest::ClassPortInfo, None, answered(0x0300)), [1]);
        assert_eq!(tries(table, None, silent), [40]);
        assert_eq!(tries(table, None, answered(status::NO_RESOURCES)), [40; 3]);
        assert_eq!(tries(SaRequest::ClassPortInfo, query, silent), [11]);
        assert_eq!(tries(SaRequest::ClassPortInfo, query, answered(status::BUSY)), [11]);
        assert_eq!(tries(SaRequest::ClassPortInfo, query, answered(status::REDIRECT)), [11; 3]);
    }

    #[test]
    fn a_report_is_acknowledged_to_its_sender_with_the_sas_qkey() {
        let (mut client, sender) = (asking(0), MadAddress { lid: 7, qkey: 0, ..SA });
        let mut mad = SaRequest::ClassPortInfo.encode(0);
        mad[3] = method::REPORT;
        client.receive(Packet { address: sender, mad, timed_out: false }, Moment::PAST);
        let (packet, _) = client.next_to_send(Moment::PAST).unwrap();
        assert_eq!((packet.address, packet.mad[3]), (MadAddress { lid: 7, ..SA }, method::REPORT | method::RESPONSE));
    }

    #[test]
    fn a_cancelled_query_is_neither_sent_nor_awaited() {
        let mut client = asking(0);
        (1..=4).for_each(|query| client.submit(SaRequest::ClassPortInfo, Some(TransactionId(query))));
        let sent = [(); 2].map(|()| MadHeader::parse(&send(&mut client).0.mad).unwrap().transaction.get());
        [1, 3].into_iter().for_each(|query| client.cancel(TransactionId(query)));
        assert_eq!(sent.map(|transaction| client.awaits(transaction)), [false, true]);
        assert_eq!(client.queue.iter().map(|exchange| exchange.query).collect::<Vec<_>>(), [Some(TransactionId(4))]);
        client.clear();
        assert_eq!(client.next_due(), Moment::NEVER);
    }
}
