//! Looking up many hosts at once, with a progress bar.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use drivers::clock;
use indicatif::{ProgressBar, ProgressStyle};
use resolver::{Progress, Resolver};
use wire::{SockAddr, Target};

use crate::diagnosis::Diagnosis;
use crate::fault::Fault;
use crate::output::time;
use crate::peer;

/// Name servers are slow, and so is reading a long /etc/hosts for each name.
const NAME_THREADS: usize = 8;

/// The hosts that failed, in order, each with its cause.
pub type Failures<'a> = Vec<(&'a str, Arc<Fault>)>;

pub struct Batch<'a> {
    pub resolver: &'static Resolver,
    pub hosts: &'a Arc<[String]>,
    pub options: &'a peer::Options,
    pub timeout: Duration,
}

impl<'a> Batch<'a> {
    /// Finds each host's neighbour and paths.
    pub fn prefetch(self) -> Result<Failures<'a>> {
        self.run(true, |_| (), |_, _| Ok(()))
    }

    /// Finds only each host's neighbour. `before` and `after` are called for each address.
    pub fn locate(
        self,
        before: impl FnMut(&Target),
        after: impl FnMut(&Target, &Progress) -> Result<(), Fault>,
    ) -> Result<Failures<'a>> {
        self.run(false, before, after)
    }

    fn run(
        self,
        wants_paths: bool,
        mut before: impl FnMut(&Target),
        mut after: impl FnMut(&Target, &Progress) -> Result<(), Fault>,
    ) -> Result<Failures<'a>> {
        let (lookups, hosts, deadline) = (self.resolver.lookups(), self.hosts, clock::now() + self.timeout);
        let late =
            |what| Some(Arc::new(Fault::new(format!("no {what} within {}", time(self.timeout)), "Raise --timeout.")));
        let (mut faults, mut unnamed, mut diagnosis) =
            (vec![late("address for the name"); hosts.len()], Vec::new(), None);
        let bar =
            ProgressBar::new(hosts.len() as u64).with_style(ProgressStyle::with_template("{wide_bar} {percent}%")?);

        let names = self.look_up_names(self.options.source(self.resolver)?);
        let in_time = std::iter::from_fn(|| {
            names.recv_timeout(deadline.since(clock::now())).ok().filter(|_| clock::now() < deadline)
        });
        let targets = in_time.flat_map(|(index, targets)| {
            let targets = targets.map_err(|error| unnamed.push((index, error))).inspect_err(|()| bar.inc(1));
            targets.into_iter().flatten().enumerate().map(move |(nth, target)| ((index, nth, target), target))
        });
        let targets = targets.inspect(|(_, target)| before(target));
        let report = |(index, nth, target): (usize, usize, Target), progress: &Progress| {
            let is_located = !wants_paths && progress.located().is_some_and(|at| at.location.has_sa());
            // A host's first failure stands, whatever its other ports get.
            if nth == 0 || faults[index].is_none() {
                faults[index] = match progress.outcome() {
                    Some(Err(failure)) if !is_located => {
                        Some(diagnosis.get_or_insert_with(Diagnosis::new).explain(&target, failure, || None).into())
                    }
                    Some(_) => after(&target, progress).err().map(Arc::new),
                    None => late("answer"),
                };
            }
            bar.inc(u64::from(nth == 0));
        };
        if wants_paths {
            let has_lapsed = Arc::new(Fault::new(
                "its path was found, but had expired or been dropped by the end",
                "Run this again. If it recurs, raise `ttl` or `grace`, or run the service.",
            ));
            lookups
                .prefetch(targets, deadline, report)
                .into_iter()
                .for_each(|(index, ..)| faults[index] = Some(has_lapsed.clone()));
        } else {
            lookups.locate(targets, deadline, report);
        }
        bar.finish_and_clear();
        for (index, error) in unnamed {
            let remedy =
                if Path::new(&hosts[index]).is_file() { "To read the file of that name, use --file." } else { "" };
            faults[index] =
                Some(error.downcast().unwrap_or_else(|error| Fault::new(format!("{error:#}"), remedy)).into());
        }
        Ok(hosts.iter().zip(faults).filter_map(|(host, fault)| Some((host.as_str(), fault?))).collect())
    }

    /// getaddrinfo cannot be interrupted, so nobody waits for these threads.
    fn look_up_names(&self, source: SockAddr) -> mpsc::Receiver<(usize, Result<Vec<Target>>)> {
        let ((sender, receiver), next, resolver) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)), self.resolver);
        for _ in 0..NAME_THREADS.min(self.hosts.len()) {
            let (sender, next, hosts, options) =
                (sender.clone(), next.clone(), self.hosts.clone(), self.options.clone());
            std::thread::spawn(move || {
                let mut indexes =
                    std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < hosts.len());
                indexes.all(|index| sender.send((index, options.targets(resolver, source, &hosts[index]))).is_ok())
            });
        }
        receiver
    }
}
