"""Checks a checkpoint's cosignature by c2sp.org/tlog-cosignature: `cosignature.py CHECKPOINT WITNESS_KEY`."""

import hashlib
import sys
from base64 import b64decode
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

text, signatures = Path(sys.argv[1]).read_text().split("\n\n")
name, key_id, encoded = sys.argv[2].split("+", 2)
key = b64decode(encoded)
(line,) = (line for line in signatures.splitlines() if line.startswith(f"— {name} "))
signature = b64decode(line.split()[2])

assert key[0] == 4
assert signature[:4] == bytes.fromhex(key_id) == hashlib.sha256(f"{name}\n".encode() + key).digest()[:4]
message = f"cosignature/v1\ntime {int.from_bytes(signature[4:12])}\n{text}\n"
Ed25519PublicKey.from_public_bytes(key[1:]).verify(signature[12:], message.encode())
