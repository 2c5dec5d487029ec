//! What the operator is still to be told. All processes share it, so that a flood is one message.
//!
//! `waiting` has a line of JSON for each notice, and `sent` has the time of the last message.

use std::fs::{self, File};
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::store::{Lock, Store};

#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub title: String,
    pub text: String,
}

impl Store {
    pub fn add_notice(&self, notice: &Notice) -> io::Result<()> {
        let (_turn, mut file) = self.open_notices()?;
        file.write_all(format!("{}\n", serde_json::json!(notice)).as_bytes())
    }

    /// Takes all that wait. If the last message is younger than `interval`, it says how much too young.
    pub fn take_notices(&self, interval: Duration) -> io::Result<Result<Vec<Notice>, Duration>> {
        let (_turn, file) = self.open_notices()?;
        let sent = self.folder.join("notices/sent");
        let age = sent
            .metadata()
            .and_then(|it| it.modified())
            .ok()
            .and_then(|it| it.elapsed().ok());
        let lines = io::read_to_string(&file)?;
        if lines.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        if let Some(rest) = age.and_then(|age| interval.checked_sub(age)) {
            return Ok(Err(rest));
        }
        file.set_len(0)?;
        File::create(sent)?.set_modified(SystemTime::now())?;
        Ok(Ok(lines.lines().flat_map(serde_json::from_str).collect()))
    }

    fn open_notices(&self) -> io::Result<(Lock, File)> {
        let folder = self.folder.join("notices");
        fs::create_dir_all(&folder)?;
        let turn = Lock::take(&folder)?;
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(folder.join("waiting"))?;
        Ok((turn, file))
    }
}
