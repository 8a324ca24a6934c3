//! Reading the map and saving our own. Threads of their own do both, since a file system can hang.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use drivers::map_file::{self, MapError};
use drivers::settings::Settings;
use engine::map::{FabricMap, MapPartition};
use engine::upkeep::GivenMap;

/// inotify hears nothing of another host's writes to a network file system.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// How long a start waits for the map, and a stop for the saving.
const LONGEST_WAIT: Duration = Duration::from_millis(1000);

pub struct Maps {
    /// The site's map, or else our own.
    path: PathBuf,
    is_sites: bool,
    loaded: Receiver<Option<Arc<FabricMap>>>,
    /// The reading thread ends when this is dropped.
    _is_wanted: Sender<()>,
    saving: Option<JoinHandle<()>>,
}

impl Maps {
    pub fn start(settings: &Settings) -> Self {
        let (path, is_sites) = (Self::path_for(settings), settings.map.is_some());
        let ((sender, loaded), (is_wanted, stop), file) = (mpsc::channel(), mpsc::channel(), path.clone());
        thread::spawn(move || keep_reading(&file, is_sites, &sender, &stop));
        Self { path, is_sites, loaded, _is_wanted: is_wanted, saving: None }
    }

    pub fn is_for(&self, settings: &Settings) -> bool {
        (&self.path, self.is_sites) == (&Self::path_for(settings), settings.map.is_some())
    }

    /// The map, if it has changed: `Some(None)` if it can no longer be used. At the start it is worth a short wait.
    pub fn news(&self, is_start: bool) -> Option<Option<GivenMap>> {
        let map = self.loaded.recv_timeout(if is_start { LONGEST_WAIT } else { Duration::ZERO }).ok()?;
        Some(map.map(|map| GivenMap { map, is_sites: self.is_sites }))
    }

    /// Does nothing where the site has a map, or while an earlier call is still writing.
    pub fn save(&mut self, partitions: impl FnOnce() -> Vec<MapPartition>) {
        if self.is_sites || self.saving.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let (path, map) = (self.path.clone(), FabricMap { made_at: SystemTime::now(), partitions: partitions() });
        self.saving = (map.port_count() != 0).then(|| {
            thread::spawn(move || {
                if let Err(error) = write(&path, &map) {
                    log::warn!("{}: cannot save the table for the next boot: {error}", path.display());
                }
            })
        });
    }

    pub fn finish_saving(&self) {
        let began = Instant::now();
        while self.saving.as_ref().is_some_and(|thread| !thread.is_finished()) && began.elapsed() < LONGEST_WAIT {
            thread::sleep(LONGEST_WAIT / 200);
        }
    }

    fn path_for(settings: &Settings) -> PathBuf {
        settings.map.clone().unwrap_or_else(|| settings.state_dir.join("table.map"))
    }
}

/// Our own map is read only once: what we save later is what we have.
fn keep_reading(path: &Path, is_sites: bool, loaded: &Sender<Option<Arc<FabricMap>>>, stop: &Receiver<()>) {
    let mut known = None;
    loop {
        let version =
            fs::metadata(path).ok().map(|about| (about.ino(), about.len(), about.ctime(), about.ctime_nsec()));
        if known.replace(version) != Some(version) {
            let _ = loaded.send(read(path, is_sites));
        }
        if !is_sites || stop.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

fn read(path: &Path, is_sites: bool) -> Option<Arc<FabricMap>> {
    const MOST_LOGGED: usize = 10;
    let began = Instant::now();
    match map_file::load(path) {
        Ok((map, problems)) => {
            problems.iter().take(MOST_LOGGED).for_each(|problem| log::warn!("skipped {problem}"));
            log::info!(
                "{}: read a map of {} ports in {} ms",
                path.display(),
                map.port_count(),
                began.elapsed().as_millis()
            );
            Some(map.into())
        }
        Err(MapError::Io(error)) if !is_sites && error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => {
            log::warn!("{}: the map is refused: {error}", path.display());
            None
        }
    }
}

fn write(path: &Path, map: &FabricMap) -> io::Result<()> {
    if let Some(directory) = path.parent().filter(|directory| fs::create_dir(directory).is_ok()) {
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    let unfinished = path.with_extension("new");
    let mut out = BufWriter::new(fs::File::create(&unfinished)?);
    out.get_ref().set_permissions(Permissions::from_mode(0o644))?;
    map_file::write(&mut out, map)?;
    out.flush()?;
    out.get_ref().sync_all()?;
    fs::rename(unfinished, path)
}
