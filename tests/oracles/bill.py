"""Holds a bill of materials against CycloneDX's own library: `bill.py FILE`."""

import json
import sys
from pathlib import Path

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

text = Path(sys.argv[1]).read_text()
if fault := JsonStrictValidator(SchemaVersion.V1_6).validate_str(text):
    sys.exit(str(fault))

# The schema cannot see whether a reference leads anywhere.
bill = json.loads(text)
model = bill["metadata"]["component"]
known = [component["bom-ref"] for component in [model, *bill["components"]]]
used = [dataset["ref"] for dataset in model["modelCard"]["modelParameters"]["datasets"]]
for dependency in bill["dependencies"]:
    used += [dependency["ref"], *dependency["dependsOn"]]
assert len(set(known)) == len(known) and set(used) == set(known)
