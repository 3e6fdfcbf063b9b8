"""Holds a hand-off against docs/reference/handoff.md and the files here, and prints its members."""

import hashlib
import json
import sys
import tarfile
from pathlib import Path, PurePosixPath


def described(path: Path) -> dict[str, object]:
    return {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


folder = Path(sys.argv[1])
manifest, packed = json.loads((folder / "manifest.json").read_text()), folder / "code.tar.gz"
assert manifest["code_archive"] == {"name": packed.name} | described(packed)
assert packed.read_bytes()[3:8] == bytes(5), "the gzip header has a name or a time"
for file in manifest["payload_files"] + manifest["rebuild_maps"]:
    assert file == {"path": file["path"]} | described(Path(file["path"]))

with tarfile.open(packed) as archive:
    assert archive.getnames() == sorted(manifest["code_files"], key=lambda name: PurePosixPath(name).parts)
    for member in archive:
        owner = (member.uid, member.gid, member.uname, member.gname)
        assert (member.isreg(), owner, member.mtime, member.mode) == (True, (0, 0, "", ""), 0, 0o644)
        content = archive.extractfile(member)
        assert content and content.read() == Path(member.name).read_bytes()
        assert manifest["code_files"][member.name] == described(Path(member.name))["sha256"]
        print(member.name)
