//! Who owns each session of the protocols before 2026-07-28. rmcp itself lets any request use any
//! of them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use http::HeaderValue;
use parking_lot::Mutex;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{SessionId, SessionManager};

/// Past this, a client's new session closes the one that it has used least recently.
const MAX_PER_OWNER: usize = 256;

pub struct Sessions {
    manager: Arc<LocalSessionManager>,
    owned: Mutex<HashMap<String, VecDeque<SessionId>>>,
}

impl Sessions {
    pub fn new(manager: Arc<LocalSessionManager>) -> Self {
        Self {
            manager,
            owned: Mutex::default(),
        }
    }

    pub fn belongs_to(&self, id: &HeaderValue, owner: &str) -> bool {
        let mut owned = self.owned.lock();
        let Some(sessions) = owned.get_mut(owner) else {
            return false;
        };
        let session = sessions
            .iter()
            .rposition(|session| *id == **session)
            .and_then(|position| sessions.remove(position));
        session.map(|session| sessions.push_back(session)).is_some()
    }

    pub async fn claim(&self, id: &HeaderValue, owner: &str) {
        let Ok(id) = id.to_str() else { return };
        let evicted = {
            let open = self.manager.sessions.read().await;
            let mut owned = self.owned.lock();
            let sessions = owned.entry(owner.to_owned()).or_default();
            sessions.retain(|session| open.contains_key(session));
            sessions.push_back(id.into());
            (sessions.len() > MAX_PER_OWNER)
                .then(|| sessions.pop_front())
                .flatten()
        };
        if let Some(session) = evicted {
            let _ = self.manager.close_session(&session).await;
        }
    }
}
