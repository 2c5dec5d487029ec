//! The forms that a name, a refspec or an address must have to be carried back.

use std::net::IpAddr;

/// It can't be taken for an option, a path or an address.
pub fn is_word(text: &[u8]) -> bool {
    text.first().is_some_and(u8::is_ascii_alphanumeric)
        && text
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte))
}

/// Stricter than git's own rule.
pub fn is_ref_name(text: &[u8]) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "._-+/@#".contains(character);
    str::from_utf8(text).is_ok_and(|text| {
        !text.is_empty()
            && text.chars().all(is_plain)
            && !text.starts_with('-')
            && !text.contains("..")
    })
}

/// Any other could overwrite the user's own branches at the next fetch.
pub fn is_refspec_of(remote: &[u8], spec: &[u8]) -> bool {
    let spec: Vec<_> = spec
        .strip_prefix(b"+")
        .unwrap_or(spec)
        .iter()
        .map(|&byte| if byte == b'*' { b'x' } else { byte })
        .collect();
    match spec.split(|byte| *byte == b':').collect::<Vec<_>>()[..] {
        [from, to] => {
            is_ref_name(from)
                && is_ref_name(to)
                && to.starts_with(&[b"refs/remotes/", remote, b"/"].concat())
        }
        _ => false,
    }
}

/// Whether git reaches it by https or ssh. A folder on this machine would have its hooks run there.
pub fn is_network_address(address: &str) -> bool {
    let (is_ssh, parts) = match address.split_once("://") {
        Some(("https", rest)) => (false, rest.split_once('/')),
        Some(("ssh", rest)) => (true, rest.split_once('/')),
        Some(_) => return false,
        None => (true, address.split_once(':')),
    };
    let Some((authority, path)) = parts else {
        return false;
    };
    // With a colon, the user's name would be followed by a password.
    let (user, place) = authority.split_once('@').unwrap_or(("git", authority));
    let (host, port) = place.split_once(':').unwrap_or((place, "0"));
    is_word(user.as_bytes())
        && is_word(host.as_bytes())
        && port.parse::<u16>().is_ok()
        && !(is_ssh && is_this_machine(host))
        && !path.is_empty()
        && !path.starts_with('-')
        && path
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._~/%+@-".contains(&byte))
}

fn is_this_machine(host: &str) -> bool {
    let host = host.to_lowercase();
    if let Ok(address) = host.parse::<IpAddr>() {
        return address.is_loopback() || address.is_unspecified();
    }
    // The resolver takes `127.1` and `0x7f000001` for addresses too.
    let is_number =
        |label: &str| label.starts_with("0x") || label.bytes().all(|byte| byte.is_ascii_digit());
    let system = rustix::system::uname();
    let own_name = system.nodename().to_string_lossy();
    host.split('.').all(is_number)
        || host.split('.').any(|label| label == "localhost")
        || own_name.eq_ignore_ascii_case(&host)
}
