"""Signed repositories for apt and pacman, and mounts that make each the host's own. They need root."""

import hashlib
import os
import shutil
import subprocess
from email.utils import formatdate
from pathlib import Path


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


class Repository:
    def __init__(self, top):
        self.top, self.folder, self.mounts = top, top / "repository", []
        self.folder.mkdir(parents=True)
        for home in ["own", "stranger"]:
            (top / home).mkdir(mode=0o700)
            self.gpg(home, "--passphrase", "", "--quick-generate-key", f"{home}@example.com", "ed25519", "sign")

    def gpg(self, home, *arguments):
        return call("gpg", "--batch", "--yes", "--homedir", self.top / home, *arguments)

    def mount(self, place):
        """Returns the folder or file that now stands there."""
        own = self.top / "host" / place.replace("/", "_")
        own.parent.mkdir(exist_ok=True)
        own.mkdir() if Path(place).is_dir() else own.touch()
        call("mount", "--bind", own, place)
        self.mounts.append(place)
        return own

    def close(self):
        for place in self.mounts:
            call("umount", "--lazy", place)
        for home in ["own", "stranger"]:
            call("gpgconf", "--homedir", self.top / home, "--kill", "all")

    def stage(self, files):
        tree = self.top / "tree"
        shutil.rmtree(tree, ignore_errors=True)
        for name, content in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            (tree / name).chmod(0o4755 if "bin/" in name else 0o755)
        return tree


class Apt(Repository):
    command = "apt-get install -y tool"

    def adopt(self):
        status = Path("/var/lib/dpkg/status").read_text()
        self.status = self.mount("/var/lib/dpkg") / "status"
        self.status.write_text(status)
        self.config = self.mount("/etc/apt")
        self.gpg("own", "--output", self.config / "key.gpg", "--export")

    def point_at(self, url):
        (self.config / "sources.list").write_text(f"deb [signed-by=/etc/apt/key.gpg] {url} ./\n")

    def control(self, name, version):
        return f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: none\nDescription: none\n"

    def host_has(self, name, version):
        others = [it for it in self.status.read_text().strip().split("\n\n") if f"Package: {name}\n" not in it]
        self.status.write_text("\n\n".join([*others, f"{self.control(name, version)}Status: install ok installed\n"]))

    def add(self, name, files, version="1-1", needs=(), script=""):
        depends = ", ".join("{} (= {})".format(*it.split("=")) if "=" in it else it for it in needs)
        control = self.control(name, version) + (f"Depends: {depends}\n" if needs else "")
        tree = self.stage(files | {"DEBIAN/control": control, "DEBIAN/postinst": f"#!/bin/sh\n{script}"})
        call("dpkg-deb", "--build", "-Zgzip", tree, self.folder / f"{name}.deb")

    def publish(self, signer="own"):
        def digest(file):
            return hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_size

        def entry(file):
            return "{}Filename: ./{}\nSHA256: {}\nSize: {}\n".format(
                call("dpkg-deb", "-f", file), file.name, *digest(file)
            )

        index, release = self.folder / "Packages", self.top / "Release"
        index.write_text("\n".join(map(entry, self.folder.glob("*.deb"))))
        release.write_text("Date: {}\nSHA256:\n {} {} Packages\n".format(formatdate(usegmt=True), *digest(index)))
        self.gpg(signer, "--output", self.folder / "InRelease", "--clearsign", release)


class Pacman(Repository):
    command = "pacman -S --noconfirm tool"

    def adopt(self):
        self.local = self.mount("/var/lib/pacman") / "local"
        self.local.mkdir()
        (self.local / "ALPM_DB_VERSION").write_text("9\n")
        self.config = self.mount("/etc/pacman.conf")
        keyring = self.local.with_name("gnupg")
        keyring.mkdir()
        self.gpg("own", "--check-trustdb")
        for name in ["pubring.kbx", "trustdb.gpg"]:
            shutil.copyfile(self.top / "own" / name, keyring / name)

    def point_at(self, url):
        options = (
            "[options]\nArchitecture = auto\nSigLevel = Required DatabaseOptional\nGPGDir = /var/lib/pacman/gnupg\n"
        )
        self.config.write_text(f"{options}[own]\nServer = {url}\n")

    def host_has(self, name, version):
        for old in self.local.glob(f"{name}-*"):
            shutil.rmtree(old)
        (self.local / f"{name}-{version}").mkdir()
        (self.local / f"{name}-{version}/desc").write_text(f"%NAME%\n{name}\n\n%VERSION%\n{version}\n\n")
        (self.local / f"{name}-{version}/files").touch()

    def add(self, name, files, version="1-1", needs=(), script=""):
        info = f"pkgname = {name}\npkgver = {version}\narch = any\n" + "".join(f"depend = {it}\n" for it in needs)
        tree = self.stage(files | {".PKGINFO": info, ".INSTALL": f"post_install() {{ {script or ':'}; }}"})
        for old in self.folder.glob(f"{name}-[0-9]*"):
            old.unlink()
        archive = self.folder / f"{name}-{version}-any.pkg.tar.gz"
        call("bsdtar", "-czf", archive, "-C", tree, *sorted(os.listdir(tree)))

    def publish(self, signer="own"):
        archives = list(self.folder.glob("*.pkg.tar.gz"))
        for archive in archives:
            self.gpg(signer, "--detach-sign", archive)
        for old in self.folder.glob("own.*"):
            old.unlink()
        call("repo-add", self.folder / "own.db.tar.gz", *archives)
