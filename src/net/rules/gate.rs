//! Decides whether a connection may leave a sandbox, makes it, and keeps count.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use cordon_policy::config::{Host, HostRule, Target, is_public};
use cordon_policy::planner::PlanContext;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};

use super::credentials::Credentials;
use super::health::{Finding, Health};
use super::questions::{ANSWER_TIMEOUT, MAX_OPEN, Question, Questions, Verdict};
use crate::api::{Denial, DenialKind, RequestId};
use crate::net::dialer::{Dialer, Payload};
use crate::net::traffic::{MAX_REMEMBERED, Traffic};

pub struct Gate {
    pub context: Arc<PlanContext>,
    /// The operator can add to them while the run goes on.
    pub rules: watch::Sender<Vec<HostRule>>,
    /// Allowed too. Whether they can be reached is the health of the agent's API.
    api_hosts: Vec<HostRule>,
    /// Each with whether it is one of the agent's login, which no command needs.
    does_without: Vec<(HostRule, bool)>,
    /// If the run asks, this hears of each new question.
    asked: Option<&'static Notify>,
    questions: Mutex<Questions>,
    pub credentials: Credentials,
    pub dialer: Dialer,
    pub health: Health,
    pub before_request: Vec<BeforeRequest>,
    pub traffic: watch::Sender<Traffic>,
}

/// Each request of an agent to its model waits for it.
pub type BeforeRequest = Arc<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{}", .0.hint)]
    Refused(Denial),
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

impl Gate {
    /// Without `asked`, nobody could answer a question.
    pub fn new(
        context: &Arc<PlanContext>,
        api_hosts: Vec<HostRule>,
        asked: Option<&'static Notify>,
    ) -> Self {
        let PlanContext {
            profile, settings, ..
        } = &**context;
        let does_without = profile.agent.iter().flat_map(|agent| {
            let is_of_login = |rule| agent.login.iter().any(|it| it.hosts.contains(rule));
            agent
                .does_without
                .iter()
                .map(move |rule| (rule.clone(), is_of_login(rule)))
        });
        Self {
            context: Arc::clone(context),
            rules: watch::Sender::new(profile.allowed_hosts().chain(&api_hosts).cloned().collect()),
            api_hosts,
            does_without: does_without.collect(),
            asked: asked.filter(|_| profile.asks()),
            questions: Mutex::default(),
            credentials: Credentials::new(profile, &settings.secrets),
            dialer: Dialer::new(settings.config.network.clone(), Arc::clone(&settings.trust)),
            health: Health::default(),
            before_request: Vec::new(),

            traffic: watch::Sender::default(),
        }
    }

    /// Connects to `target` if the rules or the operator allow it.
    pub async fn dial(&self, target: &Target, payload: Payload) -> Result<TcpStream, DialError> {
        // Until its model has answered, an agent has run no command that could need the host.
        let is_starting = self.traffic.borrow().tokens.total() == 0;
        let is_idle =
            |(rule, always): &(HostRule, bool)| rule.matches(target) && (is_starting || *always);
        if self.does_without.iter().any(is_idle) && !self.lists(target) {
            return Err(DialError::Refused(self.denial(target, None)));
        }
        let is_api = self.api_hosts.iter().any(|rule| rule.matches(target));
        let attempt = is_api.then(|| self.health.begin());
        let outcome = self.dial_vetted(target, payload).await;
        if let Err(DialError::Refused(denial)) = &outcome {
            self.note_refusal(denial.clone());
        }
        if let Some(attempt) = attempt {
            attempt.end(match &outcome {
                Ok(_) => Finding::Success,
                Err(error) => Finding::Unreachable(format!("can't reach {target}: {error}")),
            });
        }
        outcome
    }

    async fn dial_vetted(&self, target: &Target, payload: Payload) -> Result<TcpStream, DialError> {
        let verdict = self.ask_about(target).await;
        if verdict.is_some_and(|verdict| verdict != Verdict::Allowed) {
            return Err(DialError::Refused(self.denial(target, verdict)));
        }
        let rules = self.rules.borrow().clone();
        let addresses = match vet(&rules, target, self.dialer.resolve(target)).await? {
            Ok(addresses) => addresses,
            Err(Refusal::NotListed) => return Err(DialError::Refused(self.denial(target, None))),
            Err(Refusal::NotPublic(address)) => {
                let why = format!(
                    "is not a public address, so it must itself be listed for {target} to be \
                     reached"
                );
                return Err(DialError::Refused(self.deny(address, why)));
            }
        };
        let stream = self.dialer.connect(target, &addresses, payload).await?;
        self.note_reached(target);
        Ok(stream)
    }

    /// Connects to a host that the operator chose, rather than the sandbox.
    pub async fn dial_trusted(&self, target: &Target) -> io::Result<TcpStream> {
        self.dialer
            .dial(target)
            .await
            .inspect(|_| self.note_reached(target))
    }

    /// Whether the rules leave nothing to ask. A name can still lead to an address that is refused.
    pub fn lists(&self, target: &Target) -> bool {
        let is_private = matches!(target.host, Host::Address(address) if !is_public(address));
        let lists =
            |rule: &HostRule| rule.matches(target) && (!is_private || rule.address().is_some());
        self.rules.borrow().iter().any(lists)
    }

    /// Adds to the rules. That answers any question about those hosts.
    pub fn widen(&self, rules: &[HostRule]) {
        rules.iter().for_each(|rule| self.add_rule(rule));
        self.settle(|question| self.lists(&question.target), Verdict::Allowed);
    }

    fn add_rule(&self, rule: &HostRule) {
        self.rules.send_if_modified(|rules| {
            let is_new = !rules.contains(rule);
            rules.extend(is_new.then(|| rule.clone()));
            is_new
        });
    }

    pub fn asks(&self) -> bool {
        self.asked.is_some()
    }

    /// Waits for the operator. `None` if there is nothing to ask, or nobody.
    async fn ask_about(&self, target: &Target) -> Option<Verdict> {
        let asked = self.asked?;
        let answer = {
            // Held over the check, so that no answer comes between that and the question.
            let mut questions = self.questions.lock();
            if self.lists(target) {
                return None;
            }
            let answer = questions.ask(target);
            self.show(&questions);
            answer
        };
        asked.notify_one();
        Some(match answer {
            Ok(mut answer) => answer
                .changed()
                .await
                .map_or(Verdict::Unanswered, |()| *answer.borrow()),
            Err(verdict) => verdict,
        })
    }

    pub fn answer(&self, id: RequestId, verdict: Verdict) {
        self.settle(|question| question.id == id, verdict);
    }

    pub async fn expire_questions(self: Arc<Self>) {
        loop {
            let expiry = self.questions.lock().next_expiry();
            tokio::time::sleep_until(expiry).await;
            self.settle(|question| question.expires <= expiry, Verdict::Unanswered);
        }
    }

    /// For a run that has ended. It can ask no more.
    pub fn drop_questions(&self) {
        self.questions.lock().has_run_ended = true;
        self.settle(|_| true, Verdict::Unanswered);
    }

    fn settle(&self, chosen: impl Fn(&Question) -> bool, verdict: Verdict) {
        let mut questions = self.questions.lock();
        questions.settle(chosen, verdict, |target| match verdict {
            Verdict::Allowed => self.add_rule(&HostRule::Exactly(target.clone())),
            _ => self.note_refusal(self.denial(target, Some(verdict))),
        });
        self.show(&questions);
    }

    fn show(&self, questions: &Questions) {
        let requests = questions.requests();
        self.traffic.send_if_modified(|traffic| {
            std::mem::replace(&mut traffic.requests, requests) != traffic.requests
        });
    }

    /// For a host that no rule lists, with what came of asking about it.
    pub fn denial(&self, target: &Target, verdict: Option<Verdict>) -> Denial {
        let minutes = ANSWER_TIMEOUT.as_secs() / 60;
        let outcome = match verdict {
            None | Some(Verdict::Allowed) => String::new(),
            Some(Verdict::Denied) => ", and the request for it was denied".into(),
            Some(Verdict::Unanswered) => {
                format!(
                    ", and nobody answered the request for it within {minutes} minutes or before \
                     the run ended"
                )
            }
            Some(Verdict::NotAsked) => format!(", and {MAX_OPEN} requests were open already"),
        };
        self.deny(target, format_args!("is not on the allow-list{outcome}"))
    }

    pub fn deny(&self, what: impl Display, why: impl Display) -> Denial {
        let commands = self.context.allow_scope().commands(&what);
        let flag = self.context.or_pass(format_args!("--allow-host {what}"));
        let hint = format!("{what} {why}; the operator can run {commands}{flag}");
        Denial::new(DenialKind::Network, what, hint)
    }

    pub fn note_refusal(&self, denial: Denial) {
        self.traffic.send_if_modified(|traffic| {
            traffic.refused.len() < MAX_REMEMBERED
                && traffic
                    .refused
                    .insert(denial.target.clone(), denial)
                    .is_none()
        });
    }

    pub fn note_unreachable(&self, target: &Target, cause: impl Display) {
        self.traffic.send_if_modified(|traffic| {
            traffic.unreachable.len() < MAX_REMEMBERED
                && traffic
                    .unreachable
                    .insert(target.to_string(), cause.to_string())
                    .is_none()
        });
    }

    fn note_reached(&self, target: &Target) {
        let name = target.to_string();
        self.traffic.send_if_modified(|traffic| {
            let is_new = !traffic.reached.contains(&name);
            if is_new {
                tracing::info!("a sandbox reached {target}");
            }
            let has_recovered = traffic.unreachable.remove(&name).is_some();
            (is_new && traffic.reached.len() < MAX_REMEMBERED && traffic.reached.insert(name))
                || has_recovered
        });
    }
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    NotListed,
    NotPublic(SocketAddr),
}

/// The addresses of `target` that may be dialled. A name is resolved once, and only if it is
/// allowed: a look-up would carry data out.
pub async fn vet(
    rules: &[HostRule],
    target: &Target,
    resolution: impl Future<Output = io::Result<Vec<SocketAddr>>>,
) -> io::Result<Result<Vec<SocketAddr>, Refusal>> {
    if !rules.iter().any(|rule| rule.matches(target)) {
        return Ok(Err(Refusal::NotListed));
    }
    let resolved = resolution
        .await?
        .into_iter()
        .map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
    let (allowed, refused): (Vec<_>, Vec<_>) = resolved.partition(|address| {
        is_public(address.ip()) || rules.iter().any(|rule| rule.address() == Some(*address))
    });
    Ok(match refused.first() {
        Some(address) if allowed.is_empty() => Err(Refusal::NotPublic(*address)),
        _ => Ok(allowed),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use cordon_policy::planner::fixture::Machine;

    #[tokio::test(start_paused = true)]
    async fn a_question_that_nobody_answers_expires_after_five_minutes() {
        let context = Machine::new().context("[network]\nask = true", "Work");
        static ASKED: Notify = Notify::const_new();
        let gate = Arc::new(Gate::new(&context.into(), Vec::new(), Some(&ASKED)));
        tokio::spawn(Arc::clone(&gate).expire_questions());
        let target = Target::parse("example.com", 443).unwrap();
        // Each is asked anew, whenever it comes.
        for pause in [0, 100] {
            tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
            let began = tokio::time::Instant::now();
            assert_eq!(gate.ask_about(&target).await, Some(Verdict::Unanswered));
            assert_eq!(began.elapsed().as_secs(), 300);
            assert!(gate.traffic.borrow().requests.is_empty());
        }
        assert!(
            gate.traffic.borrow().refused["example.com:443"]
                .hint
                .contains("nobody answered")
        );
    }

    /// Vets `target` as if it resolved to `answers`. Nothing is dialled.
    async fn vetted(
        rules: &[&str],
        target: &str,
        answers: &[&str],
    ) -> Result<Vec<String>, Refusal> {
        let rules: Vec<HostRule> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        let resolution = async {
            Ok(answers
                .iter()
                .map(|answer| answer.parse().unwrap())
                .collect())
        };
        let target = Target::parse(target, 443).unwrap();
        let addresses = vet(&rules, &target, resolution).await.unwrap();
        addresses.map(|addresses| addresses.iter().map(SocketAddr::to_string).collect())
    }

    #[tokio::test]
    async fn a_name_that_is_not_allowed_is_never_resolved() {
        let target = Target::parse("example.org", 443).unwrap();
        let rules = ["example.com".parse().unwrap()];
        let vetted = vet(&rules, &target, async { panic!("resolved") }).await;
        assert_eq!(vetted.unwrap(), Err(Refusal::NotListed));
    }

    #[tokio::test]
    async fn a_private_address_must_itself_be_listed() {
        let private = ["10.1.2.3:443"];
        assert_eq!(
            vetted(&["example.com"], "example.com", &private).await,
            Err(Refusal::NotPublic(private[0].parse().unwrap()))
        );
        assert!(
            vetted(&["*", "10.1.2.3:80"], "example.com", &private)
                .await
                .is_err()
        );
        assert_eq!(
            vetted(&["example.com", "10.1.2.3"], "example.com", &private)
                .await
                .unwrap(),
            private
        );
    }

    #[tokio::test]
    async fn only_the_public_answers_of_a_mixed_set_are_dialled() {
        let answers = [
            "[::ffff:127.0.0.1]:443",
            "203.0.113.7:443",
            "169.254.169.254:443",
        ];
        assert_eq!(
            vetted(&["*"], "example.com", &answers).await.unwrap(),
            ["203.0.113.7:443"]
        );
    }

    #[test]
    fn special_addresses_are_not_public() {
        let special = "0.0.0.0 127.8.8.8 10.0.0.1 172.31.0.1 192.168.0.1 169.254.169.254 \
                       100.100.100.200 224.0.0.1 255.255.255.255 198.18.0.1 28.198.31.255 :: ::1 ::7f00:1 \
                       fe80::1 fd00:ec2::254 ff02::1 64:ff9b::a00:1 2002:7f00:1:: 2001::1";
        for address in special.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in [
            "203.0.113.7",
            "172.32.0.1",
            "2001:db8::1",
            "64:ff9b::cb00:7107",
        ] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
