//! Whether this user can open what resolution needs.

use std::path::Path;
use std::{fs, io};

use drivers::ucma::{self, Channel};
use rustix::fs::{Access, access};

use crate::fault::Fault;

pub fn rdma_cm_fault() -> Option<Fault> {
    Some(closed(Path::new(ucma::DEVICE), &Channel::open().err()?, "rdma_ucm"))
}

pub fn uverbs_fault(device: &str) -> Option<Fault> {
    let is_its = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim_end() == device)
    };
    let Some(entry) = fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten().find(is_its) else {
        return Some(Fault::new(format!("{device} has no uverbs device"), "Run `modprobe ib_uverbs`."));
    };
    let path = Path::new("/dev/infiniband").join(entry.file_name());
    Some(closed(&path, &access(&path, Access::READ_OK | Access::WRITE_OK).err()?.into(), "ib_uverbs"))
}

fn closed(path: &Path, error: &io::Error, module: &str) -> Fault {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::NotFound => Fault::new(
            format!("{path} does not exist"),
            format!("Run `modprobe {module}`, or pass the device into this container."),
        ),
        io::ErrorKind::PermissionDenied => Fault::new(
            format!("{path} is closed to this user"),
            "Give it its usual mode, 0666, and allow it in the job's device cgroup.",
        ),
        _ => Fault::new(format!("cannot open {path}: {error}"), "See the kernel's log."),
    }
}
