//! Runs a command that can read the system's programs, write only the current folder, and reach no
//! network.
//!
//! ```text
//! cargo run -p cordon-sandbox --example confine -- sh -c 'ls /; touch here /usr/there'
//! ```

use std::error::Error;
use std::io::{stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::{env, io};

use cordon_sandbox::channel::{Channel, Event, Exit, InitRequest, SetUp};
use cordon_sandbox::plan::{Access, Attach, Command, Limits, Mount, MountKind, Plan, Program};
use cordon_sandbox::{Builtin, Child};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let cwd = env::current_dir()?;
    let mut args = env::args_os().skip(1);
    let set_up = SetUp {
        plan: plan(&cwd)?,
        caches: Default::default(),
        shared: Vec::new(),
    };
    let program = Program {
        name: args.next().ok_or("name a command")?,
        args: args.collect(),
        env: vec![("PATH".into(), "/usr/bin:/bin".into())],
        cwd,
        streams: [Attach::Directly; 3],
        is_service: false,
    };

    let (ours, theirs) = UnixStream::pair()?;
    let no_builtin: Builtin = |_, _, _| Err(io::ErrorKind::Unsupported.into());
    // Dropping it ends every process of the sandbox.
    let _sandbox = Child::spawn(None, None, None, &Channel(theirs), no_builtin)?;
    let init = Channel(ours);
    init.send(&InitRequest::Confine(set_up), &[])?;
    let (stdin, stdout, stderr) = (stdin(), stdout(), stderr());
    let run = InitRequest::Run(Command::Program(program));
    loop {
        match init.receive()?.0 {
            Event::Confined(enforced, _) => {
                eprintln!("confined by {:?}", enforced.layers);
                init.send(&run, &[stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
            }
            Event::Ended { exit, .. } => {
                return Ok(ExitCode::from(match exit {
                    Exit::Code(code) => code as u8,
                    Exit::Signal(signal) => 128 + signal as u8,
                }));
            }
            Event::CannotExecute(errno) => return Err(io::Error::from_raw_os_error(errno).into()),
            Event::Failed(error) => return Err(error.into()),
            _ => {}
        }
    }
}

fn plan(cwd: &Path) -> io::Result<Plan> {
    let mount = |path: &str, kind| Mount {
        path: path.into(),
        kind,
    };
    let mut mounts = vec![
        host(cwd, Access::Write)?,
        mount("/dev", MountKind::Devices),
        mount("/proc", MountKind::Proc),
    ];
    for path in ["/bin", "/lib", "/lib64", "/usr"].map(Path::new) {
        if path.exists() {
            mounts.push(host(path, Access::Read)?);
        }
    }
    mounts.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Plan {
        mounts,
        listeners: Vec::new(),
        has_network: false,
        is_for_program: true,
        // Without a cgroup, only the number of processes is limited.
        limits: Limits {
            memory_bytes: u64::MAX,
            pids: 256,
            cpus: None,
            disk_bytes: None,
        },
        allow_ptrace: false,
        forbid_setuid: true,
    })
}

fn host(path: &Path, access: Access) -> io::Result<Mount> {
    let metadata = path.symlink_metadata()?;
    let kind = match metadata.is_symlink() {
        true => MountKind::Link(path.read_link()?),
        false => MountKind::Host((&metadata).into(), access),
    };
    Ok(Mount {
        path: path.into(),
        kind,
    })
}
