//! ibacm's hosts file, read again whenever it has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use drivers::hosts_file::Hosts;
use drivers::settings::Settings;

/// The file's inode, size and change time, if it exists.
type Version = Option<[i64; 4]>;

pub struct HostsFile {
    /// `None` if the site uses none.
    path: Option<PathBuf>,
    loaded: Mutex<Option<(Version, Arc<Hosts>)>>,
}

impl HostsFile {
    pub fn new(settings: &Settings) -> Self {
        Self { path: settings.addr_preload.then(|| settings.addr_data_file.clone()), loaded: Mutex::default() }
    }

    pub fn current(&self) -> Option<Arc<Hosts>> {
        let path = self.path.as_ref()?;
        let version = fs::metadata(path).ok().map(|m| [m.ino() as i64, m.len() as i64, m.ctime(), m.ctime_nsec()]);
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.as_ref().is_none_or(|(known, _)| *known != version) {
            let (hosts, problems) = Hosts::load(path);
            for problem in problems {
                log::warn!("{problem}");
            }
            *loaded = Some((version, Arc::new(hosts)));
        }
        loaded.as_ref().map(|(_, hosts)| hosts.clone())
    }
}
