"""Writes an OCI layout with one image for two platforms, and prints their config and manifest digests."""

import gzip
import hashlib
import json
import sys
from pathlib import Path

folder = Path(sys.argv[1])
(folder / "blobs/sha256").mkdir(parents=True)


def put(kind: str, content: bytes | dict[str, object]) -> dict[str, object]:
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(data).hexdigest()
    (folder / "blobs/sha256" / digest).write_bytes(data)
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}


empty_tar = bytes(1024)
layer = put("layer.v1.tar+gzip", gzip.compress(empty_tar))
rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(empty_tar).hexdigest()}"]}
manifests, digests = [], {}
for architecture in ["amd64", "arm64"]:
    platform = {"os": "linux", "architecture": architecture}
    config = put("config.v1+json", {**platform, "rootfs": rootfs})
    manifest = put("manifest.v1+json", {"schemaVersion": 2, "config": config, "layers": [layer]})
    manifests.append({**manifest, "platform": platform})
    digests[architecture] = [config["digest"], manifest["digest"]]

index = put("index.v1+json", {"schemaVersion": 2, "manifests": manifests})
index["annotations"] = {"org.opencontainers.image.ref.name": "docker.io/library/tooling:1"}
(folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [index]}))
(folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
print(json.dumps(digests))
