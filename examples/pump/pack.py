"""Writes a container image that holds one file, as an OCI layout: `pack.py FILE FOLDER`."""

import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path

file, layout = Path(sys.argv[1]), Path(sys.argv[2])
blobs = layout / "blobs/sha256"
blobs.mkdir(parents=True, exist_ok=True)


def add(kind: str, content: bytes) -> dict[str, object]:
    name = hashlib.sha256(content).hexdigest()
    (blobs / name).write_bytes(content)
    return {
        "mediaType": f"application/vnd.oci.image.{kind}",
        "digest": f"sha256:{name}",
        "size": len(content),
    }


member, packed = tarfile.TarInfo(file.name), io.BytesIO()
member.size = file.stat().st_size
with (
    tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    file.open("rb") as content,
):
    archive.addfile(member, content)

layer = add("layer.v1.tar", packed.getvalue())
settings = {
    "os": "linux",
    "architecture": "amd64",
    "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
}
parts = {
    "schemaVersion": 2,
    "config": add("config.v1+json", json.dumps(settings).encode()),
    "layers": [layer],
}
manifest = add("manifest.v1+json", json.dumps(parts).encode())
manifest["annotations"] = {"org.opencontainers.image.ref.name": "valve:1"}
(layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
(layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
