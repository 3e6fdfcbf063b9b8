"""Checks a ledger by docs/reference/format.md, with other people's libraries and none of stagelog's code."""

import hashlib
import json
import sys
from base64 import b64decode
from pathlib import Path

import jsonschema
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from securesystemslib.dsse import Envelope
from securesystemslib.signer import Signature, SSlibKey

PAYLOAD_TYPE = "application/vnd.stagelog.event+json"


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def root(lines: list[bytes]) -> bytes:
    """RFC 6962, section 2.1."""
    if len(lines) <= 1:
        return sha256(b"\0" + lines[0] if lines else b"")
    middle = 1 << (len(lines) - 1).bit_length() - 1
    return sha256(b"\1" + root(lines[:middle]) + root(lines[middle:]))


def check_checkpoint(note: str, origin: str, public: bytes, lines: list[bytes]) -> None:
    text, signature_line = note.split("\n\n")
    dash, name, signature = signature_line.split()
    assert (dash, name) == ("—", origin)
    assert b64decode(signature)[:4] == sha256(origin.encode() + b"\n\1" + public)[:4]
    Ed25519PublicKey.from_public_bytes(public).verify(b64decode(signature)[4:], f"{text}\n".encode())
    named, size, signed_root = text.split("\n")
    assert (named, int(size), b64decode(signed_root)) == (origin, len(lines), root(lines))


def main(ledger: Path, schemas_file: Path, verifier_key: str) -> None:
    schemas = json.loads(schemas_file.read_text())
    origin, _, typed = verifier_key.split("+", 2)
    public = b64decode(typed)[1:]
    key = SSlibKey(sha256(public).hex(), "ed25519", "ed25519", {"public": public.hex()})
    lines = [
        line for file in sorted(ledger.glob("journal/*.jsonl")) for line in file.read_bytes().splitlines()
    ]

    chains: dict[str, list[str]] = {}
    for line in lines:
        entry = json.loads(line)
        assert rfc8785.dumps(entry) == line
        event, payload = entry["event"], rfc8785.dumps(entry["event"])
        signature = Signature(entry["keyid"], b64decode(entry["sig"]).hex())
        Envelope(payload, PAYLOAD_TYPE, {signature.keyid: signature}).verify([key], 1)

        chain = chains.setdefault(event["chain"], [])
        assert (event["seq"], event.get("prev")) == (len(chain), chain[-1] if chain else None)
        if not chain:
            assert event["seen"]["root"] == root(lines[: event["seen"]["size"]]).hex()
        chain.append(sha256(payload).hex())

        if event.get("detached"):
            digest = event["body"]["digest"]
            body = (ledger / "objects" / digest[:2] / digest[2:]).read_bytes()
            assert (sha256(body).hex(), rfc8785.dumps(json.loads(body))) == (digest, body)
        if not event["kind"].startswith("x."):
            validator = jsonschema.Draft202012Validator(schemas[event["kind"]])
            validator.validate(event)
            assert not validator.is_valid(event | {"body": []})

    check_checkpoint((ledger / "checkpoint").read_text(), origin, public, lines)
    print(len(lines), "events")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
