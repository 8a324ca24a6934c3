//! `rdmaresolve map`.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use drivers::network_state::NetworkState;
use drivers::port::Port;
use drivers::sa_session::Session;
use drivers::{clock, map_file};
use engine::arp::Neighbour;
use engine::map::{FabricMap, MapAddress, MapPartition};
use resolver::Progress;
use wire::mad::SaRequest;
use wire::{Endpoints, Gid, PKey, PathQuery, Target};

use crate::fault::Fault;
use crate::hosts::{self, Batch, Hosts};
use crate::output::time;
use crate::{complain, exit_code, peer, truth};

/// How many pairs of other ports are asked for, to see whether this port's paths speak for theirs.
const CROSS_CHECKS: usize = 32;
const TABLE_TIMEOUT: Duration = Duration::from_secs(45);

/// Write a map of the fabric, from which every node's service can start. Needs root
///
/// It lists every port of each partition that the hosts are in, and the addresses of those hosts. Give their names on
/// each rail that this host has. If some hosts do not answer, the map is written without their addresses, and the exit status is 1.
#[derive(clap::Args)]
pub struct Map {
    #[command(flatten)]
    hosts: Hosts,
    /// Replace this file, in one step, instead of printing the map
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Stop waiting for hosts after this many seconds, or a time such as 5min
    #[arg(long, default_value = "10min", value_parser = hosts::seconds)]
    timeout: Duration,
}

/// The addresses that were found through each local port and partition.
type Found = BTreeMap<(Gid, PKey), Vec<MapAddress>>;

impl Map {
    pub fn run(self, out: &mut impl Write) -> Result<ExitCode> {
        let (hosts, is_complete) = self.hosts.list()?;
        ensure!(rustix::process::geteuid().is_root(), "only root can ask the SA for a table of paths");
        // A file that cannot be made is found out before the work, and none is left if that is cut short.
        drop(self.output.as_deref().map(file_beside).transpose()?);
        let (resolver, began) = (crate::resolver()?, clock::now());
        let (mut network, mut found) = (NetworkState::open()?, Found::new());

        let batch = Batch { resolver, hosts: &hosts, options: &peer::Options::default(), timeout: self.timeout };
        let failures = batch.locate(
            |target| drop(NetworkState::open().and_then(|mut network| network.forget_if_stale(&target.destination))),
            |target, progress| {
                let (ends, address) = address_of(&mut network, target, progress)?;
                found.entry((ends.sgid, ends.pkey.as_full())).or_default().push(address);
                Ok(())
            },
        )?;
        hosts::complain_by_cause(&failures);
        ensure!(!found.is_empty(), "no host answered, so no map was written");

        let map = FabricMap { made_at: SystemTime::now(), partitions: partitions_for(found)? };
        match &self.output {
            Some(path) => replace(path, &map).with_context(|| format!("cannot write {}", path.display()))?,
            None => write(out, &map)?,
        }
        let (answered, took) = (hosts.len() - failures.len(), time(clock::now().since(began)));
        complain(format_args!(
            "mapped {} ports, and the addresses of {answered} of {} hosts, in {took}",
            map.port_count(),
            hosts.len()
        ));
        Ok(exit_code(is_complete && failures.is_empty()))
    }
}

fn address_of(
    network: &mut NetworkState,
    target: &Target,
    progress: &Progress,
) -> Result<(Endpoints, MapAddress), Fault> {
    let mut look = || {
        let (location, ip) = (progress.located()?.location, target.destination.ip()?);
        // An address of this host's own is on the link that has it, and in no neighbour table.
        let index = if location.is_local() {
            network.owner_of(ip)
        } else {
            network.route(&target.source, &target.destination).map(|route| route.link)
        };
        let link = network.link(index.ok()?).ok()??;
        let hardware = if location.is_local() {
            link.address
        } else {
            network.hardware_of(&Neighbour { ip, link: link.link }).ok()??
        };
        Some((location.ends, hardware.having(ip)))
    };
    look().ok_or_else(|| Fault::new("it has no IPoIB address that answers ARP", "Give the hosts' IPoIB names."))
}

/// Two rails on one fabric share a partition of the map.
fn partitions_for(found: Found) -> Result<Vec<MapPartition>> {
    let mut partitions: Vec<MapPartition> = Vec::new();
    for ((gid, pkey), addresses) in found {
        match partitions.iter_mut().find(|partition| partition.pkey == pkey && partition.port(gid).is_some()) {
            Some(partition) => {
                let addresses = [partition.addresses(), &addresses].concat();
                *partition = MapPartition::new(pkey, partition.usual, partition.ports().to_vec(), addresses);
            }
            None => {
                partitions.push(fetch(gid, pkey, addresses).with_context(|| format!("partition {pkey} of port {gid}"))?)
            }
        }
    }
    Ok(partitions)
}

fn fetch(gid: Gid, pkey: PKey, addresses: Vec<MapAddress>) -> Result<MapPartition> {
    let Some(mut session) = Port::owning(gid).as_ref().and_then(truth::session) else { bail!("cannot open umad") };
    let table = truth::request_within(&mut session, SaRequest::AllPaths(gid, Some(pkey)), TABLE_TIMEOUT)
        .context("cannot fetch its table of paths; run this on a host that the SA gives tables to")?;
    let mut partition = MapPartition::of_paths(pkey, || table.paths(), addresses);
    ensure!(
        partition.port(gid).is_some(),
        "the SA's table lacks this port; run this on a full member of the partition"
    );
    if partition.usual.is_some() {
        cross_check(&mut session, &mut partition)?;
    }
    if partition.usual.is_none() {
        complain(format_args!(
            "paths in partition {pkey} differ by pair, or this host's link is slower than others', so only its addresses will be used"
        ));
    }
    Ok(partition)
}

fn cross_check(session: &mut Session, partition: &mut MapPartition) -> Result<()> {
    // Switches are in the table too, but have no address.
    let is_usual = |gid: &Gid| partition.port(*gid).is_some_and(|port| port.is_usual);
    let hosts: Vec<_> = partition.addresses().iter().map(|address| address.gid).filter(is_usual).collect();
    for _ in 0..CROSS_CHECKS.min(hosts.len().pow(2)) {
        let [sgid, dgid] = [(); 2].map(|()| hosts[fastrand::usize(..hosts.len())]);
        let query = PathQuery::general(Endpoints { sgid, dgid, pkey: partition.pkey });
        let path = match (sgid != dgid).then(|| truth::request(session, SaRequest::Path(query))) {
            // Two limited members have no path.
            Some(Err(error)) if !matches!(error.downcast_ref(), Some(resolver::Failure::NoPath)) => return Err(error),
            reply => reply.and_then(|reply| reply.ok()?.path()),
        };
        if path.is_some_and(|path| !partition.cross_check(&path)) {
            break;
        }
    }
    Ok(())
}

fn write(out: &mut impl Write, map: &FabricMap) -> std::io::Result<()> {
    let mut out = BufWriter::new(out);
    map_file::write(&mut out, map)?;
    out.flush()
}

fn file_beside(path: &Path) -> Result<tempfile::NamedTempFile> {
    let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    tempfile::NamedTempFile::new_in(&directory)
        .with_context(|| format!("cannot make a file in {}", directory.display()))
}

fn replace(path: &Path, map: &FabricMap) -> Result<()> {
    let mut file = file_beside(path)?;
    write(&mut file, map)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
