"""Prints the split that docs/reference/data.md prescribes for the stage `split` of stagelog.toml."""

import hashlib
import itertools
import json
import math
import sys
import tomllib
from pathlib import Path

from safetensors import safe_open


def main() -> None:
    spec = tomllib.loads(Path("stagelog.toml").read_text())["stage"]["split"]
    with safe_open(spec["data"], framework="numpy") as file:
        h = [tuple(row) for row in file.get_tensor("h").tolist()]
        groups = file.get_tensor("groups").tolist()
        levels = [range(len(factor["levels"])) for factor in json.loads(file.metadata()["factors"])]

    def digest(seed: int, text: str) -> bytes:
        return hashlib.sha256(f"{seed}:{spec['dataset']}:{text}".encode()).digest()

    def rank(combination: tuple[int, ...]) -> str:
        return digest(spec.get("combination_seed", 20711), ",".join(map(str, combination))).hex()

    def is_seen(group: int) -> bool:
        leading = digest(spec.get("group_seed", 20721), str(group))[: spec.get("group_digest_bytes", 32)]
        return bool(int.from_bytes(leading, "big") % spec.get("seen_modulus", 5) == 0)

    ranked = sorted(itertools.product(*levels), key=rank)
    share = math.ceil(spec.get("withhold_fraction", 0.2) * len(ranked))
    withheld = ranked[: max(spec.get("withhold_at_least", 4), share)]
    rows = range(len(h))
    unseen = [row for row in rows if h[row] in withheld]
    seen = [row for row in rows if h[row] not in withheld and is_seen(groups[row])]
    held = {groups[row] for row in unseen + seen}
    source = [row for row in rows if all(abs(groups[row] - group) > spec.get("embargo", 1) for group in held)]
    bindings = len({h[row] for row in unseen})
    minimums = [
        ("source", len(source), spec.get("min_source", 64)),
        ("unseen_records", len(unseen), spec.get("min_unseen", 32)),
        ("unseen_bindings", bindings, spec.get("min_unseen_bindings", 3)),
        ("seen_records", len(seen), spec.get("min_seen", 16)),
    ]
    exclusions = [f"{name}_less_than_{least}" for name, found, least in minimums if found < least]
    split = {
        "withheld_ontology_bindings": sorted(withheld),
        "source_records": len(source),
        "unseen_records": len(unseen),
        "seen_records": len(seen),
        "unseen_observed_bindings": bindings,
        "embargoed_records": len(h) - len(source) - len(unseen) - len(seen),
        "exclusions": exclusions,
        "primary_eligible": not exclusions,
        "secondary_eligible": not exclusions and len(source) >= spec.get("min_source_secondary", 128),
        "rows": {"source": source, "unseen": unseen, "seen": seen},
    }
    json.dump(split, sys.stdout)


if __name__ == "__main__":
    main()
