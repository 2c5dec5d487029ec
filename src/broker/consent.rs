//! Where the config says so, a call goes on only if a person agrees to it.

use super::call::{Answer, Call};
use crate::api::text::printable;
use crate::api::{Cause, Code, Result};

impl Call {
    pub fn needs_consent(&self) -> bool {
        self.tool_settings().asks() && self.confirmed.as_ref() != Some(&self.tool.name)
    }

    /// `describe` gives what the person is shown.
    pub async fn confirm(&mut self, describe: impl FnOnce() -> String) -> Result<()> {
        if !self.needs_consent() {
            return Ok(());
        }
        self.record().await?;
        let name = self.tool.name.clone();
        let timeout = self.tool_settings().confirm_timeout;
        let profile = self
            .detail
            .profile
            .as_ref()
            .map(|name| format!("Profile: {name}\n"))
            .unwrap_or_default();
        // It is not redacted: it holds only what the client sent, and the person must see all of
        // that.
        let question = printable(
            &format!("Allow this call of {name}?\n{profile}{}", describe()),
            true,
        );
        let answer = self
            .unless_cancelled((self.client.ask)(question, timeout.0))
            .await?;
        let reason = match answer {
            Answer::Yes => {
                self.confirmed = Some(name);
                return Ok(());
            }
            Answer::No => "the person said no".to_owned(),
            Answer::Silence => format!("no answer came within {timeout}"),
            Answer::CannotAsk => "this client can't ask (it lacks MCP elicitation)".to_owned(),
            Answer::Stale => "the answer that came with it was for another call".to_owned(),
            Answer::Later => {
                self.detail.outcome = "asked".into();
                "the answer is still to come".to_owned()
            }
        };
        let error = Code::Declined.because(format_args!(
            "{name} needs a person's consent, and {reason}; nothing was done"
        ));
        Err(error.caused_by(match answer {
            Answer::Silence => Cause::NoAnswer,
            Answer::No => Cause::Refused,
            _ => Cause::Other,
        }))
    }
}
