"""Checks an attestation with securesystemslib and in-toto's own types: `attestation.py ENVELOPE PUBLIC_PEM`.

Prints the statement.
"""

import json
import sys
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1 import provenance_pb2  # type: ignore[import-untyped]
from in_toto_attestation.v1 import statement, statement_pb2  # type: ignore[import-untyped]
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

envelope = Envelope.from_dict(json.loads(Path(sys.argv[1]).read_text()))
(keyid,) = envelope.signatures
envelope.verify([SSlibKey.from_crypto(load_pem_public_key(Path(sys.argv[2]).read_bytes()), keyid)], 1)
assert envelope.payload_type == "application/vnd.in-toto+json"

# Both parsers refuse a field that the schema lacks.
parsed = json_format.Parse(envelope.payload, statement_pb2.Statement())
statement.Statement.copy_from_pb(parsed).validate()
assert parsed.predicate_type == "https://slsa.dev/provenance/v1"
json_format.ParseDict(json.loads(envelope.payload)["predicate"], provenance_pb2.Provenance())
print(envelope.payload.decode())
