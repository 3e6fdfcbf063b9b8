"""Holds pipeline files, and the TOML in Markdown pages, against a JSON Schema: `SCHEMA FILE…`."""

import json
import re
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match

schema = json.loads(Path(sys.argv[1]).read_text())
Draft7Validator.check_schema(schema)
for path in map(Path, sys.argv[2:]):
    text = path.read_text()
    # A block that is fenced as `toml policy.toml` is no pipeline.
    blocks = re.findall(r"```toml(?! policy\.toml).*?\n(.*?)```", text, re.DOTALL)
    for toml in blocks if path.suffix == ".md" else [text]:
        if error := best_match(Draft7Validator(schema).iter_errors(tomllib.loads(toml))):
            sys.exit(f"{path} is refused at {error.json_path}: {error.message}")
