"""Builds one binary for Linux, and packs it into dist/ as an archive, a wheel and an npm package.

Run it through `make dist`, which installs the linker that it needs.
"""

import base64
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import Any

NAME = "adcp-ledger"
ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
# The oldest C library that Rust supports: CentOS 7's, from 2012.
GLIBC = (2, 17)
NPM_CPUS = {"x86_64": "x64", "aarch64": "arm64"}
# Every file gets this date, so that the same binary gives the same packages.
DATE = (2000, 1, 1, 0, 0, 0)
SECONDS = 946_684_800

Files = dict[str, bytes]


def cargo(*arguments: str) -> str:
    tools = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, env=environment, text=True)


def build(target: str, folder: Path) -> bytes:
    cargo("zigbuild", "--release", "--bin", NAME, "--target", f"{target}.{GLIBC[0]}.{GLIBC[1]}")
    binary = (folder / target / "release" / NAME).read_bytes()
    needs = max((int(major), int(minor)) for major, minor in re.findall(rb"\0GLIBC_(\d+)\.(\d+)", binary))
    if needs > GLIBC:
        sys.exit(f"the binary needs glibc {needs[0]}.{needs[1]}, which is newer than its packages would say")
    return binary


def licences(packages: list[dict[str, Any]], target: str) -> bytes:
    """The licence texts of the crates that are compiled in, each text once."""
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none", "--target", target)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    users: dict[str, list[str]] = {}
    for package in packages:
        if package["source"] and (package["name"], f"v{package['version']}") in linked:
            files = sorted(Path(package["manifest_path"]).parent.iterdir())
            found = [it for it in files if it.is_file() and re.match("LICEN[CS]E|COPYING|NOTICE", it.name.upper())]
            for text in [it.read_text(errors="replace") for it in found] or [f"Licensed under {package['license']}."]:
                users.setdefault(text.strip(), []).append(f"{package['name']} {package['version']}")
    return "".join(f"==== {', '.join(names)}\n\n{text}\n\n" for text, names in users.items()).encode()


def mode(path: str) -> int:
    return 0o755 if path.rsplit("/", 1)[-1] == NAME else 0o644


def write_tar(name: str, folder: str, files: Files) -> None:
    with gzip.GzipFile(DIST / name, "wb", mtime=SECONDS) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        for path, content in files.items():
            entry = tarfile.TarInfo(f"{folder}/{path}")
            entry.size, entry.mode, entry.mtime = len(content), mode(path), SECONDS
            tar.addfile(entry, io.BytesIO(content))


def write_wheel(package: dict[str, Any], cpu: str, binary: bytes, legal: Files, readme: bytes) -> None:
    stem = f"{NAME.replace('-', '_')}-{package['version']}"
    tag = f"py3-none-manylinux_{GLIBC[0]}_{GLIBC[1]}_{cpu}"
    headers = [
        "Metadata-Version: 2.4",
        f"Name: {NAME}",
        f"Version: {package['version']}",
        f"Summary: {package['description']}",
        f"Keywords: {','.join(package['keywords'])}",
        f"License-Expression: {package['license']}",
        *(f"License-File: {path}" for path in legal),
        "Description-Content-Type: text/markdown",
    ]
    info = f"{stem}.dist-info"
    files = {
        f"{stem}.data/scripts/{NAME}": binary,
        **{f"{info}/licenses/{path}": content for path, content in legal.items()},
        f"{info}/METADATA": "\n".join(headers).encode() + b"\n\n" + readme,
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: {NAME}\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    record = ""
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record += f"{path},sha256={digest},{len(content)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(DIST / f"{stem}-{tag}.whl", "w") as wheel:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path, DATE)
            entry.external_attr = (0o100000 | mode(path)) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)


def write_npm(package: dict[str, Any], cpu: str, files: Files) -> None:
    manifest = {key: package[key] for key in ["name", "version", "description", "keywords", "license"]}
    manifest |= {"bin": {NAME: NAME}, "os": ["linux"], "cpu": [NPM_CPUS[cpu]], "libc": ["glibc"]}
    files = {"package.json": json.dumps(manifest, indent=2).encode()} | files
    write_tar(f"{NAME}-{package['version']}.tgz", "package", files)


def main() -> None:
    cpu = platform.machine()
    if sys.platform != "linux" or cpu not in NPM_CPUS:
        sys.exit("packages are built on Linux, for x86_64 or aarch64; elsewhere use `cargo install --locked --path .`")
    target = f"{cpu}-unknown-linux-gnu"
    metadata = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", target))
    package = next(it for it in metadata["packages"] if it["name"] == NAME)
    binary = build(target, Path(metadata["target_directory"]))
    legal = {name: (ROOT / name).read_bytes() for name in ["LICENSE", "NOTICE"]}
    legal["THIRD-PARTY-LICENSES"] = licences(metadata["packages"], target)
    readme = (ROOT / "README.md").read_bytes()
    files = {NAME: binary, "README.md": readme} | legal

    shutil.rmtree(DIST, ignore_errors=True)
    DIST.mkdir()
    archive = f"{NAME}-{package['version']}-{cpu}-linux"
    write_tar(f"{archive}.tar.gz", archive, files)
    write_wheel(package, cpu, binary, legal, readme)
    write_npm(package, cpu, files)
    sums = "".join(f"{hashlib.sha256(it.read_bytes()).hexdigest()}  {it.name}\n" for it in sorted(DIST.iterdir()))
    (DIST / "SHA256SUMS").write_text(sums)
    print(sums, end="")


if __name__ == "__main__":
    main()
