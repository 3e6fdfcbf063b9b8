"""Checks files of JSON Lines against the schemas with the same names: `SCHEMA_FOLDER FILE…`.

A file is named `SCHEMA.jsonl`. A field that its schema does not describe is refused too.
"""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

for path in map(Path, sys.argv[2:]):
    schema = json.loads((Path(sys.argv[1]) / f"{path.stem}.json").read_text())
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator({**schema, "unevaluatedProperties": False})
    lines = path.read_text().splitlines()
    if not lines:
        sys.exit(f"{path} is empty")
    for line in lines:
        if error := best_match(validator.iter_errors(json.loads(line))):
            sys.exit(f"{path} is refused at {error.json_path}: {error.message}")
