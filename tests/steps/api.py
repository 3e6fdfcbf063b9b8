"""Uses each function of the package, in an empty project."""

import hashlib
import subprocess
import sys
from pathlib import Path

import stagelog

assert "torch" not in sys.modules and "numpy" not in sys.modules
assert stagelog.steps(3, state={}) == range(3)

Path("-words").write_text("b\na\n")
Path("count.py").write_text(
    "import stagelog\n"
    "stagelog.metric('lines', 1)\n"
    "stagelog.metric('lines', 2)\n"
    "stagelog.note('two\\u2028lines')\n"
    "open('count', 'w').write(str(len(open('sorted').readlines())))\n"
)
first = stagelog.record("sort", ["sort", "-o", "sorted", "./-words"], inputs=Path("-words"), outputs="sorted")
assert first.outputs == (stagelog.File("sorted", hashlib.sha256(b"a\nb\n").hexdigest()),)
second = stagelog.record("count", [sys.executable, "count.py"], inputs=["sorted"], outputs=["count"])
assert (second.metrics, second.notes) == ({"lines": 2.0}, ("two\u2028lines",))
stagelog.note("outside any stage")
assert stagelog.runs() == [first, second] and first.finished < second.finished

lineage = stagelog.lineage("count")
assert [(run.stage, run.id) for run in lineage.runs] == [("count", second.id), ("sort", first.id)]
assert {source.path for source in lineage.sources} == {"-words", "count.py"}
assert lineage.runs[1].outputs == first.outputs

subprocess.run(["stagelog", "replay", "sort"], check=True)
(verdict,) = stagelog.verdicts("sort", ledger=".stagelog")
assert (verdict.verdict, verdict.run, verdict.latest) == ("identical", first.id, True)

for call, exit_code in [
    (lambda: stagelog.record("bad", ["sh", "-c", "exit 7"]), 7),
    (lambda: stagelog.runs("srot"), 2),
]:
    try:
        call()
    except stagelog.StagelogError as error:
        assert error.exit_code == exit_code, error
    else:
        raise AssertionError("the call has not failed")
