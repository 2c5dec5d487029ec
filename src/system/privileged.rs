//! What cordon can ask of root. It has no privilege itself: polkit lets it start a packaged unit,
//! and that unit checks the name against root's list. The checks here only make a refusal clearer.

use std::path::Path;

use cordon_policy::config::Document;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unit::plain_name;
use super::{UnitName, has_systemd};
use crate::api::text::name_of;
use crate::api::{Code, Result};

/// Starts each unit in turn. It prints what that has written, unless the unit was not started at
/// all.
const SCRIPT: &str = r#"for unit; do
    log=/run/cordon/$unit.log before=$(stat -c %y "/run/cordon/$unit.log" 2>&1)
    said=$(systemctl --no-ask-password start -- "$unit" 2>&1); code=$?
    if [ "$(stat -c %y "$log" 2>&1)" != "$before" ]; then cat "$log"
    elif [ $code != 0 ]; then printf '%s\n' "$said" "Is cordon's user in the group cordon, and is polkit running?" >&2; fi
    [ $code = 0 ] || exit $code
done"#;

#[derive(Clone, Copy, PartialEq)]
pub enum PrivilegedAction {
    Service,
    Package,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Start,
    Stop,
    Restart,
}

impl PrivilegedAction {
    pub fn is_offered(self) -> bool {
        let is_there = |path: &str| Path::new(path).exists();
        has_systemd()
            && is_there(&format!(
                "/usr/lib/systemd/system/{}@.service",
                self.template()
            ))
            && (self == Self::Service || is_there("/usr/bin/pacman"))
    }

    pub fn command(self, action: Option<Action>, names: &[String]) -> Result<Vec<String>> {
        let names = names
            .iter()
            .map(|name| self.parse(name))
            .collect::<Result<Vec<_>>>()?;
        if names.is_empty() {
            return Err(Code::InvalidArgument.because("`packages` is empty"));
        }
        if !self.is_offered() {
            let error = Code::Unavailable
                .because("this needs systemd, and the units that cordon's Arch package installs");
            return Err(match self {
                Self::Package => error.fix("pass `cwd`, to add them to one project"),
                Self::Service => error,
            });
        }
        let list = Path::new(if self == Self::Service {
            "/etc/cordon/allowed-units"
        } else {
            "/etc/cordon/allowed-packages"
        });
        let text = Document::read(list)
            .map(|list| list.text)
            .unwrap_or_default();
        let listed: Vec<_> = text
            .lines()
            .filter_map(|line| self.parse(line.split('#').next()?).ok())
            .collect();
        if let Some(name) = names.iter().find(|name| !listed.contains(name)) {
            let error = Code::NotAllowed
                .because(format_args!("{name} is not listed in {}", list.display()));
            return Err(error.fix(format_args!(
                "the administrator can run: echo {name} | sudo tee -a {}",
                list.display()
            )));
        }
        let action = action
            .map(|action| name_of(action) + ":")
            .unwrap_or_default();
        // `+` is the one character of a name that a unit's can't have, and `:` is none of a
        // package's.
        let units = names.iter().map(|name| {
            format!(
                "{}@{action}{}.service",
                self.template(),
                name.replace('+', ":")
            )
        });
        Ok(["/bin/sh", "-c", SCRIPT, "sh"]
            .map(String::from)
            .into_iter()
            .chain(units)
            .collect())
    }

    fn template(self) -> &'static str {
        if self == Self::Service {
            "cordon-svc"
        } else {
            "cordon-pkg"
        }
    }

    fn parse(self, text: &str) -> Result<String> {
        match self {
            Self::Service => text.parse().map(|UnitName(name)| name),
            Self::Package => plain_name(text, "package", "@._+-").map(String::from),
        }
    }
}
