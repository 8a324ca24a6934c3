//! Line-based files as people type them: ours and ibacm's.

use std::fmt;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Something that was skipped: where, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// A file, a file and line, or a variable.
    pub place: String,
    pub cause: String,
}

impl Problem {
    pub fn with_file(path: &Path, error: &io::Error) -> Self {
        Self { place: path.display().to_string(), cause: error.to_string() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.place, self.cause)
    }
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    // Without O_NONBLOCK, a named pipe in the file's place would hang the host.
    read_from(OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, limit)
}

pub fn read_from(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("the file is larger than the limit of {} KiB", limit / 1024)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives `take` each line that has content, without its comment and outer blanks. Returns the lines
/// that it refused.
pub fn parse<'a>(path: &Path, text: &'a str, mut take: impl FnMut(&'a str) -> Result<(), String>) -> Vec<Problem> {
    /// A file of the wrong kind is wrong on every line.
    const MOST_PROBLEMS: usize = 100;
    let mut problems = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let content = line.split('#').next().unwrap_or_default();
        let content = content.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let result = match content {
            "" => Ok(()),
            _ if content.contains('\0') => Err("the line is not UTF-8 text; save the file as UTF-8".to_owned()),
            _ => take(content),
        };
        if let Err(cause) = result
            && problems.len() < MOST_PROBLEMS
        {
            problems.push(Problem { place: format!("{}:{number}", path.display()), cause });
        }
    }
    problems
}

/// Splits `key value`, or `key = value`.
pub fn key_and_value(line: &str) -> (&str, &str) {
    let is_gap = |c: char| c.is_whitespace() || c == '=';
    line.split_once(is_gap).map_or((line, ""), |(key, value)| (key, value.trim_start_matches(is_gap)))
}

/// A user's text, shortened and escaped for a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}
