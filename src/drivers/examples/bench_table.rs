//! Fills this user's table for the native benchmark, which has no kernel to ask. It stores a path to each
//! peer that `fake-ibacm` can name, from the one port in sysfs, as if the SA had just given it with QoS off.

use std::error::Error;

use rdmaresolve_drivers::clock;
use rdmaresolve_drivers::port::Port;
use rdmaresolve_drivers::settings::Settings;
use rdmaresolve_drivers::table_file::TablePlace;
use rdmaresolve_drivers::table_memory::MappedTable;
use tables::{Entry, Kind, Lifetime};
use wire::{CheckedPath, Endpoints, Lid, PKey, PathKey, PathQuery, PathRecord};

const PEERS: u16 = 16_384;

fn main() -> Result<(), Box<dyn Error>> {
    let port = Port::with_sa().next().ok_or("there is no port")?;
    let (sgid, attachment) = port.gids().next().zip(port.attachment(PKey::DEFAULT)).ok_or("the port is not active")?;
    let table = MappedTable::new(Kind::User, Some(TablePlace::user(&Settings::load().0.table_dir).open_or_create()?))?;
    for peer in 1..=PEERS {
        let dgid = sgid.with_guid(sgid.guid() & !0xffff | u64::from(peer));
        let query = PathQuery::general(Endpoints { sgid, dgid, pkey: PKey::DEFAULT });
        let record =
            PathRecord { slid: Lid(1.into()), dlid: Lid(peer.into()), mtu: 0x85, rate: 0x87, ..query.template() };
        let key = PathKey::new(query, attachment);
        table.put(&key, Entry::from_sa(Some(CheckedPath::new(record, &key)?), clock::now(), Lifetime::Ttl));
    }
    Ok(())
}
