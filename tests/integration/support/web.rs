//! A web server on loopback that remembers what it was asked.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

pub struct WebServer {
    pub port: u16,
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl WebServer {
    /// Answers every request with "hello".
    pub fn start() -> Self {
        Self::answering(|_| (200, "hello".into()))
    }

    /// `answer` is given the head of each request, and returns a status and a body.
    pub fn answering(answer: impl FnMut(&str) -> (u16, String) + Send + 'static) -> Self {
        Self::with_header("Server: mock", answer)
    }

    pub fn with_header(
        header: &'static str,
        mut answer: impl FnMut(&str) -> (u16, String) + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&requests);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty());
                let head = head.collect::<Vec<_>>().join("\n").to_lowercase();
                let (status, body) = answer(&head);
                seen.lock().unwrap().push(head);
                let _ = write!(
                    stream,
                    "HTTP/1.1 {status} X\r\n{header}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        Self {
            port: address.port(),
            address: address.to_string(),
            requests,
        }
    }

    /// The head of each request, in lower case.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
