use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bstr::ByteSlice;
use proptest::prelude::*;

use super::*;

type Changes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

fn set(name: &str, value: &str) -> (Vec<u8>, Option<Vec<u8>>) {
    (name.into(), Some(value.into()))
}

fn empty(id_len: usize) -> Reftable {
    let newest = Some(Header {
        id_len,
        block_size: 256,
        max_update_index: 0,
    });
    Reftable {
        newest,
        ..Reftable::default()
    }
}

fn entry(id_len: usize, message: &str) -> Vec<u8> {
    let (old, new) = ("00".repeat(id_len), "ab".repeat(id_len));
    format!("{old} {new} A B <a@b> 1700000000 -0330{message}").into()
}

/// Several ref blocks and a log block.
fn sample(id_len: usize) -> Vec<u8> {
    let id = "ab".repeat(id_len);
    let mut changes: Changes = (0..9)
        .map(|n| set(&format!("refs/heads/{n}"), &id))
        .collect();
    changes.extend([set("HEAD", "ref: refs/heads/0"), ("refs/gone".into(), None)]);
    let stash = [entry(id_len, "\tfirst"), entry(id_len, "")];
    empty(id_len).table_for(&changes, Some(&stash)).unwrap().1
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: io::Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    assert!(error.to_string().contains(cause), "{error}");
}

/// Whatever is accepted is then used, since its numbers reach the writer.
fn survives(table: Vec<u8>) {
    let changes = [set("HEAD", "ref: refs/heads/1")].into();
    let parsed = Reftable::parse(&[table]);
    if let Err(error) = parsed.and_then(|found| found.table_for(&changes, Some(&found.stash))) {
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}

#[test]
fn a_later_table_hides_an_earlier_one() {
    for id_len in [20, 32] {
        let mut tables = vec![sample(id_len)];
        let before = Reftable::parse(&tables).unwrap();
        assert_eq!(before.refs.len(), 10);
        assert_eq!(before.stash, [entry(id_len, "\tfirst"), entry(id_len, "")]);

        let changes = [
            set("HEAD", "ref: refs/heads/1"),
            ("refs/heads/0".into(), None),
        ]
        .into();
        let stash = [entry(id_len, "\tother")];
        tables.push(before.table_for(&changes, Some(&stash)).unwrap().1);
        let after = Reftable::parse(&tables).unwrap();
        assert_eq!(after.refs.len(), 9);
        assert_eq!(after.refs[&b"HEAD"[..]], b"ref: refs/heads/1");
        assert_eq!(after.stash, stash);
    }
}

#[test]
fn truncated_or_corrupted_tables_never_panic() {
    for table in [sample(20), sample(32)] {
        for at in 0..table.len() {
            assert_refused(Reftable::parse(&[table[..at].into()]), "reftable: ");
            for byte in [0, 0x7f, 0x80, 0xff, table[at] ^ 1] {
                let mut corrupted = table.clone();
                corrupted[at] = byte;
                survives(corrupted);
            }
        }
    }
}

/// A table with right checksums around any bytes, so that these reach the reader of records.
fn table_around(block_type: u8, records: &[u8], block_size: u16, index: u64) -> Vec<u8> {
    let indexes = index.to_be_bytes().repeat(2);
    let header = [&b"REFT\x01\0"[..], &block_size.to_be_bytes(), &indexes].concat();
    let mut table = header.clone();
    write::put_block(&mut table, 0, block_type, records).unwrap();
    let footer = [header, vec![0; 40]].concat();
    [&table[..], &footer, &crc32(&footer).to_be_bytes()].concat()
}

proptest! {
    #[test]
    fn arbitrary_records_never_panic(
        tail in prop::collection::vec(prop_oneof![3 => 0..4u8, 1 => any::<u8>()], 0..90),
        block_size in prop_oneof![0..99u16, any::<u16>()],
        index in prop_oneof![0..9u64, u64::MAX - 2..],
    ) {
        let records = [b"\0\x59", STASH_KEY, &tail].concat();
        for block_type in [REF_BLOCK, LOG_BLOCK] {
            survives(table_around(block_type, &records, block_size, index));
            survives(table_around(block_type, &[], block_size, index));
        }
    }
}

#[test]
fn expansion_is_bounded() {
    let deflated = table_around(LOG_BLOCK, &[0; 100_000], 0, 1);
    // Each record after the first repeats a name of 15 bytes in three.
    let records = [&b"\0\x78refs/heads/main\0"[..], &b"\x0f\0\0".repeat(1000)].concat();
    for table in [deflated, table_around(REF_BLOCK, &records, 0, 1)] {
        assert!(table.len() < 4000);
        let tables = [table];
        Reftable::parse(&tables).unwrap();
        assert_refused(Reftable::parse_within(&tables, 50_000), "too many bytes");
    }
    let mut understated = table_around(LOG_BLOCK, &[0; 100_000], 0, 1);
    understated[25] = 0;
    assert_refused(Reftable::parse(&[understated]), "does not inflate");
}

#[test]
fn what_git_could_not_use_is_refused() {
    assert_refused(
        Reftable::parse(&[sample(20), sample(32)]),
        "different hashes",
    );
    let with_ref = |name: &str, value: &str| empty(20).table_for(&[set(name, value)].into(), None);
    with_ref("HEAD", "ref: a").unwrap();
    assert_refused(with_ref("", "ref: a"), "name is ill-formed");
    assert_refused(with_ref("HEAD", &"ab".repeat(32)), "value is ill-formed");
    assert_refused(with_ref(&"a".repeat(256), "ref: a"), "too long");
    let none = Changes::new();
    let two_lines = [entry(20, "\ta\nb")];
    assert_refused(
        empty(20).table_for(&none, Some(&two_lines)),
        "entry is ill-formed",
    );
    assert_refused(Reftable::default().table_for(&none, None), "which hash");
    let last = Reftable::parse(&[table_around(REF_BLOCK, &[], 0, u64::MAX)]).unwrap();
    assert_refused(last.table_for(&none, None), "no update index");
}

/// A repository that real git works on.
struct Oracle {
    home: tempfile::TempDir,
    random: u64,
}

impl Oracle {
    fn below(&mut self, end: usize) -> usize {
        self.random = self
            .random
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1);
        (self.random >> 33) as usize % end
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn git(&self, arguments: &str) -> String {
        self.git_with(arguments, "")
    }

    fn git_with(&self, arguments: &str, input: &str) -> String {
        let prefix = std::env::var("CORDON_TEST_GIT").unwrap();
        let zone = ["+0000", "+0545", "-0330"][(self.random >> 40) as usize % 3];
        let mut child = Command::new(format!("{prefix}/bin/git"))
            .args([
                "-c",
                "user.name=A B",
                "-c",
                "user.email=a@b",
                "-c",
                "maintenance.auto=false",
            ])
            .args(arguments.split(' '))
            .current_dir(self.home.path())
            .env_clear()
            .env("HOME", self.home.path())
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_AUTHOR_DATE", "1700000000 +0000")
            .env("GIT_COMMITTER_DATE", format!("1700000000 {zone}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        let clean = output.status.success() && output.stderr.is_empty();
        assert!(clean, "git {arguments}: {}", output.stderr.as_bstr());
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    fn edit(&mut self) {
        let text = self.below(1 << 30).to_string();
        fs::write(self.path("file"), text).unwrap();
    }

    /// Parses the stack, and compares it with what git sees.
    fn read(&self) -> Reftable {
        let list = fs::read_to_string(self.path(".git/reftable/tables.list")).unwrap();
        let read = |name| fs::read(self.path(".git/reftable").join(name)).unwrap();
        let found = Reftable::parse(&list.lines().map(read).collect::<Vec<_>>()).unwrap();

        let format = "%(refname)=%(if)%(symref)%(then)ref:%20%(symref)%(else)%(objectname)%(end)";
        let listed = self.git(&format!(
            "for-each-ref --include-root-refs --format={format}"
        ));
        let refs = found.refs.iter();
        let refs = refs.map(|(name, value)| format!("{}={}", name.as_bstr(), value.as_bstr()));
        assert!(refs.eq(listed.lines()), "the refs differ");

        // git prints no old ids, and has the date in a selector.
        let listed = self.git("stash list --date=raw --format=%H%x20%gn%x20<%ge>%x20%gd%x09%gs");
        let listed = listed.replace("stash@{", "").replace("}\t", "\t");
        let stash = found.stash.iter().rev();
        let stash = stash.map(|line| line.to_str().unwrap().split_once(' ').unwrap().1);
        assert_eq!(Vec::from_iter(stash), Vec::from_iter(listed.lines()));
        found
    }

    /// Adds a table, and checks that it changes what was asked and nothing else.
    fn write(&self, before: &Reftable, changes: Changes, stash: Option<&[Vec<u8>]>) {
        let (name, table) = before.table_for(&changes, stash).unwrap();
        fs::write(self.path(".git/reftable").join(&name), table).unwrap();
        let list = self.path(".git/reftable/tables.list");
        writeln!(
            fs::File::options().append(true).open(list).unwrap(),
            "{name}"
        )
        .unwrap();

        let mut refs = before.refs.clone();
        for (name, value) in changes {
            match value {
                Some(value) => refs.insert(name, value),
                None => refs.remove(&name),
            };
        }
        let after = self.read();
        assert!(after.refs == refs, "the refs differ");
        assert_eq!(after.stash, stash.unwrap_or(&before.stash));
    }

    /// Makes `stash` the reflog, and its last entry the ref.
    fn write_stash(&self, before: &Reftable, stash: &[Vec<u8>]) {
        let top = stash
            .last()
            .map(|line| line.split_str(" ").nth(1).unwrap().into());
        self.write(before, [("refs/stash".into(), top)].into(), Some(stash));
    }

    fn step(&mut self) {
        let before = self.read();
        let n = self.below(4);
        let at = self.below(before.stash.len().max(1));
        let head = self.git("rev-parse HEAD");
        self.edit();
        match self.below(13) {
            0 => _ = self.git("commit -qam next"),
            1 => _ = self.git(&format!("branch -f b{n}")),
            2 => _ = self.git(&format!("update-ref -d refs/heads/b{n}")),
            3 => _ = self.git(&format!("tag -fam tag t{n}")),
            4 => _ = self.git(&format!("symbolic-ref refs/s{n} refs/heads/main")),
            5 => _ = self.git("pack-refs --all"),
            6 if !before.stash.is_empty() => _ = self.git(&format!("stash drop -q {at}")),
            7 => {
                let changes = [
                    set(&format!("refs/heads/b{n}"), &head),
                    set(&format!("refs/s{n}"), "ref: refs/heads/main"),
                    (format!("refs/tags/t{n}").into(), None),
                ];
                self.write(&before, changes.into(), None);
            }
            8 => self.write_stash(&before, &before.stash[at..]),
            9 => self.write(&before, Changes::new(), Some(&before.stash)),
            _ => _ = self.git("stash -q"),
        }
    }
}

fn agrees_with_git(hash: &str, block_size: usize, seed: u64) {
    let mut oracle = Oracle {
        home: tempfile::tempdir().unwrap(),
        random: seed,
    };
    oracle.git(&format!(
        "init -q -b main --ref-format=reftable --object-format={hash}"
    ));
    oracle.git(&format!("config reftable.blockSize {block_size}"));
    oracle.edit();
    oracle.git("add file");
    oracle.git("commit -qm first");
    oracle.git("tag -am tag annotated");
    let head = oracle.git("rev-parse HEAD");
    (0..40).for_each(|_| oracle.step());

    // Enough for index and object blocks, and for many log blocks.
    let creations = (0..3000).map(|n| format!("create refs/heads/many/{n} {head}\n"));
    oracle.git_with("update-ref --stdin", &creations.collect::<String>());
    oracle.git("pack-refs --all");
    oracle.edit();
    oracle.git("stash -q");
    let before = oracle.read();
    let deleted = (0..1500).map(|n| (format!("refs/heads/many/{}", 2 * n).into(), None));
    let added = (0..3000).map(|n| set(&format!("refs/heads/more/{n}"), &head));
    let mut changes: Changes = deleted.chain(added).collect();
    changes.extend([set("refs/tags/copy", &oracle.git("rev-parse annotated"))]);
    // git warns of a gap unless each entry starts from the id that the one before it set.
    let top = oracle.git("rev-parse stash");
    let again =
        (0..200).map(|n| format!("{top} {top} C <c@d> {} -0945\tagain {n}", 1 << 30).into());
    let stash: Vec<_> = before.stash.iter().cloned().chain(again).collect();
    oracle.write(&before, changes, Some(&stash));
    // A search takes another path through git than a listing.
    assert_eq!(oracle.git("rev-parse more/2999"), head);
    assert!(
        oracle
            .git("show-ref -d copy")
            .ends_with("refs/tags/copy^{}")
    );
    oracle.git("fsck --no-dangling");
    (0..10).for_each(|_| oracle.step());

    oracle.write(&oracle.read(), Changes::new(), None);
    oracle.git("reflog expire --expire=all refs/stash");
    oracle.write_stash(&oracle.read(), &[]);
    oracle.git("stash clear");
    oracle.edit();
    oracle.git("stash -q");
    oracle.edit();
    oracle.git("commit -qam last");
    oracle.git("pack-refs --all");
    oracle.git("fsck --no-dangling");
    let stash = oracle.read().stash;
    assert_eq!(stash.len(), 1);
    assert!(stash[0].starts_with("0".repeat(head.len()).as_bytes()));
}

#[test]
#[ignore = "needs git 2.54 or later, installed in the folder that CORDON_TEST_GIT names"]
fn agrees_with_git_on_sha1() {
    agrees_with_git("sha1", 4096, 1);
    agrees_with_git("sha1", 512, 2);
}

#[test]
#[ignore = "needs git 2.54 or later, installed in the folder that CORDON_TEST_GIT names"]
fn agrees_with_git_on_sha256() {
    agrees_with_git("sha256", 4096, 3);
    agrees_with_git("sha256", 65536, 4);
}
