//! People who have attached to a job's terminal, each over a socket of their own.
//!
//! They are sent what the emulator has made of the output, and never the output itself. So a program
//! can't reach their terminal's clipboard or title, and they see no secret.

use std::io;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

/// What comes from one of them, as a line of JSON.
#[derive(Serialize, Deserialize)]
pub enum Gesture {
    Keys(Vec<u8>),
    /// Rows and columns.
    Size([NonZeroU16; 2]),
    #[serde(skip)]
    Left,
}

pub struct Attachments {
    arrivals: mpsc::Receiver<UnixStream>,
    screen: watch::Sender<vt100::Screen>,
    gestures: (mpsc::Sender<Gesture>, mpsc::Receiver<Gesture>),
}

impl Attachments {
    pub fn new(arrivals: mpsc::Receiver<UnixStream>, screen: &vt100::Screen) -> Self {
        Self {
            arrivals,
            screen: watch::Sender::new(screen.clone()),
            gestures: mpsc::channel(1),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.screen.is_closed()
    }

    pub fn show(&self, screen: &vt100::Screen) {
        if !self.is_empty() {
            self.screen.send_replace(screen.clone());
        }
    }

    /// Safe to cancel. Each newcomer's first gesture is their size.
    pub async fn next(&mut self) -> Gesture {
        loop {
            tokio::select! {
                Some(gesture) = self.gestures.1.recv() => return gesture,
                Some(socket) = self.arrivals.recv() => {
                    tokio::spawn(serve(socket, self.screen.subscribe(), self.gestures.0.clone()));
                }
            }
        }
    }
}

async fn serve(
    mut socket: UnixStream,
    mut screens: watch::Receiver<vt100::Screen>,
    gestures: mpsc::Sender<Gesture>,
) {
    let (reader, mut writer) = socket.split();
    let listen = async {
        let mut lines = BufReader::new(reader).lines();
        while let Some(line) = lines.next_line().await? {
            let _ = gestures.send(serde_json::from_str(&line)?).await;
        }
        io::Result::Ok(())
    };
    // One who reads slowly misses frames, and holds nothing up.
    let draw = async move {
        let mut shown: Option<vt100::Screen> = None;
        while screens.changed().await.is_ok() {
            let screen = screens.borrow_and_update().clone();
            let bytes = match shown.filter(|shown| shown.size() == screen.size()) {
                Some(shown) => screen.state_diff(&shown),
                None => screen.state_formatted(),
            };
            writer.write_all(bytes.as_bytes()).await?;
            shown = Some(screen);
        }
        Ok(())
    };
    let _ = tokio::select! { ended = listen => ended, ended = draw => ended };
    let _ = gestures.send(Gesture::Left).await;
}
