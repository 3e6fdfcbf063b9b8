"""Measures stagelog beside its peers, and prints tables in Markdown. `scripts/bench` runs it."""

import getpass
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import LIMITS, Cost, duration, measure_limits, once, printed, row, shell, timed
from year import busy_year

NUMPY = f"python {Path(__file__).parent}/with_numpy.py"
IN_TOTO = "in-toto-run --step-name step --signing-key ../key.pem"
DVC_INIT = "dvc init --no-scm; dvc config core.check_update false; dvc config core.analytics false"
TRIVIAL = "stagelog record trivial -- true"
MILLION = 1_000_000


def start_up() -> float:
    return timed("true", 30).seconds


def short_commands() -> None:
    shell(f"stagelog init; {DVC_INIT}; dvc stage add --name trivial true")
    # It starts a command, and syncs the journal, the checkpoint and its folder before that and after.
    ours, limit = timed(TRIVIAL, 30), ("2 starts and 6 syncs", 2 * start_up() + 6 / LIMITS["syncs"])
    row("`record` of `true`", ours, "`in-toto-run`", timed(f"{IN_TOTO} -- true", 10).seconds, 20, limit)
    row("", ours, "`dvc repro`", timed("dvc repro --force", 5).seconds, 25)

    stages = {f"s{n}": (f"cp f{n} f{n + 1}", f"f{n}", f"f{n + 1}") for n in range(10)}
    toml = (
        f'stage.{name} = {{ run = "{run}", in = "{a}", out = "{b}" }}\n'
        for name, (run, a, b) in stages.items()
    )
    Path("stagelog.toml").write_text("".join(toml))
    yaml = {name: {"cmd": run, "deps": [a], "outs": [b]} for name, (run, a, b) in stages.items()}
    Path("dvc.yaml").write_text(json.dumps({"stages": yaml}))
    shell("echo 1 > f0; dvc repro; stagelog run")
    ours = timed("stagelog run --json", 30)
    assert {stage["outcome"] for stage in printed()["stages"]} == {"up-to-date"}
    row(
        "`run` with nothing to do, 10 stages",
        ours,
        "`dvc repro`",
        timed("dvc repro", 5).seconds,
        40,
        ("1 start", start_up()),
    )


def large_files() -> None:
    shell(f"stagelog init; {DVC_INIT}; mkdir four; head -c 2G /dev/urandom > large; split -n 4 large four/")
    hashing, cores = 2**31 / LIMITS["sha256_bytes"], min(4, LIMITS["cores"])
    ours, peer = timed("stagelog record a --no-store --in large -- true"), timed("openssl dgst -sha256 large")
    row(
        "`record --no-store` of 2 GiB",
        ours,
        "`openssl dgst`",
        peer.seconds,
        1,
        ("SHA-256 on a core", hashing),
    )
    ours, limit = (
        timed("stagelog record a --no-store --in four -- true"),
        ("SHA-256 on all cores", hashing / cores),
    )
    row("the same in 4 files", ours, "`openssl dgst`", peer.seconds, 0.9 * cores, limit)
    store("2 GiB", "large")


def small_files() -> None:
    shell(f"stagelog init; {DVC_INIT}; python $BENCHES/inputs.py small-files")
    ours, peer = (
        timed("stagelog record a --no-store --in small -- true", 10),
        timed(f"{IN_TOTO} --materials small -- true"),
    )
    limit = (
        "`find`, `openssl` on all cores",
        timed("find small -type f -exec openssl dgst -sha256 {} +").seconds,
    )
    row(
        "`record --no-store` of 20,000 files of 4 KiB",
        ours,
        "`in-toto-run`",
        peer.seconds,
        8,
        (limit[0], limit[1] / LIMITS["cores"]),
    )
    store("20,000 files", "small")


def nothing_to_do() -> None:
    shell(
        f"stagelog init; {DVC_INIT}; head -c 2G /dev/urandom > large; python $BENCHES/inputs.py small-files"
    )
    command = "ls small | wc -l > count"
    Path("stagelog.toml").write_text(
        f'stage.a = {{ run = "{command}", in = ["large", "small"], out = "count" }}'
    )
    stage = {"cmd": command, "deps": ["large", "small"], "outs": ["count"]}
    Path("dvc.yaml").write_text(json.dumps({"stages": {"a": stage}}))
    shell("dvc repro; stagelog run")
    ours = timed("stagelog run --json", 10)
    assert [stage["outcome"] for stage in printed()["stages"]] == ["up-to-date"]
    peer = timed("dvc repro")
    assert "up to date" in shell("dvc repro")
    limit = "`find`", timed("find large small -size +1000G", 10).seconds
    row("`run` with nothing to do, 2 GiB and 20,000 files", ours, "`dvc repro`", peer.seconds, 10, limit)


def store(what: str, path: str) -> None:
    ours = timed(f"stagelog record a --in {path} -- true", before="rm -rf .stagelog/objects/*")
    peer = timed(f"dvc add {path}", before=f"rm -rf .dvc/cache {path}.dvc $DVC_SITE_CACHE_DIR")
    copy = timed(f"sh -c 'cp -r {path} copy && sync -f .'", before="rm -rf copy")
    row(f"storing {what}", ours, "`dvc add`", peer.seconds, 4, ("`cp` and `sync`", copy.seconds))


def features() -> None:
    shell("stagelog init; python $BENCHES/inputs.py tables")
    ours, peer = timed("stagelog run --force"), timed(f"{NUMPY} features", 1)
    once(f"{NUMPY} count-inexact")
    wrong = printed()
    assert wrong["ours"] == 0
    inflating = timed("python -m zipfile --test rig.zip", 1).seconds / LIMITS["cores"]
    name = f"NumPy, with {wrong['numpy'] / wrong['all']:.0%} of its means inexact"
    row(
        "features from a zip of 500 MB of tables",
        ours,
        name,
        peer.seconds,
        3,
        ("zlib on all cores", inflating),
    )


def diff() -> None:
    shell("python $BENCHES/inputs.py weights")
    for other, words in [("one", "one weight"), ("all", "every weight")]:
        ours, found = timed(f"stagelog diff --json base {other}", code=1), printed()["distance"]["differing"]
        peer = timed(f"{NUMPY} diff base {other}", 1)
        assert found == printed()["distance"]["differing"]
        reading = min(json.loads(shell(f"gauge read base {other}"))["seconds"] for _ in range(3))
        row(
            f"`diff` of 2 GiB safetensors, apart in {words}",
            ours,
            "NumPy",
            peer.seconds,
            3,
            ("reading them", reading),
        )


def parquet() -> None:
    shell("python $BENCHES/inputs.py parquet")
    ours = timed("stagelog diff --json base one", code=1)
    assert printed()["distance"]["differing"] == 1
    compare = "import pyarrow.parquet as pq; exit(not pq.read_table('base').equals(pq.read_table('one')))"
    peer = timed(f'python -c "{compare}"', code=1)
    gibibytes = Path("base").stat().st_size / 2**30
    work = f"`diff` of {gibibytes:.1f} GiB of Parquet, apart in the last row"
    row(work, ours, f"pyarrow, in {peer.megabytes:,.0f} MB", peer.seconds, 1)


def profile() -> None:
    shell(
        f"python $BENCHES/inputs.py profile {getpass.getuser()}; echo ProfileHDF5Dir=nodes > acct_gather.conf"
    )
    settings = ["ClusterName=a", "SlurmctldHost=localhost", "AcctGatherProfileType=acct_gather_profile/hdf5"]
    Path("slurm.conf").write_text("\n".join(settings) + "\n")

    def work(program: str, name: str) -> Cost:
        script = f"{program} -j 7 -p nodes -S -o {name}.h5"
        script += f" && {program} -j 7 -i {name}.h5 -E -s Tasks -l Node:Totals -o {name}.csv"
        return timed(f"env SLURM_CONF={Path.cwd()}/slurm.conf sh -c '{script}'", before=f"rm -f {name}.*")

    ours, peer = work("stagelog profile", "ours"), work("sh5util", "theirs")
    shell("sort ours.csv > sorted; sort theirs.csv | cmp - sorted")
    limit = "`cat` and `sync`", timed("sh -c 'cat nodes/*/* > all && sync all'", before="rm -f all").seconds
    row("merge and totals of a 1,000-node profile", ours, "sh5util", peer.seconds, 3, limit)


def checkpoints() -> None:
    """Packs 16 checkpoints of each precision, and 1 GB with and without two more bytes."""
    for name in ["float32", "bfloat16", "appended"]:
        shell("rm -rf .stagelog data; stagelog init")
        if name == "appended":
            record = "stagelog record a --in data -- true"
            shell(f"head -c 1G /dev/urandom > data; {record}; echo 1 >> data; {record}")
        else:
            shell(f"$BENCHES/../.tools/torch/bin/python $BENCHES/training/save_checkpoints.py {name}")
            shell("stagelog record a --in data -- true")
        restore = "stagelog restore a --inputs"
        plain = timed(restore, before="rm -rf data")
        ours, packing = once("stagelog pack --json"), printed()
        share = packing["packed_bytes"] / packing["plain_bytes"]
        work = f"`pack` of {packing['plain_bytes'] / 1e6:,.0f} MB, {name}, into {share:.0%}"
        row(work, ours, "`restore` before it", plain.seconds, 0)
        row("`restore` after it", timed(restore, before="rm -rf data"), "the same", plain.seconds, 0)


def large_inputs() -> None:
    shell("stagelog init; yes 'step 12345 of 100000: loss 0.12345, accuracy 0.98765' | head -c 500M > lines")
    Path("stagelog.toml").write_text('stage.a.run = "cat lines"')
    peer = timed("sh -c 'cat lines | tee copy'")
    ours = timed("stagelog run --force", before="rm -rf .stagelog/objects/*")
    row("`run` of a stage that prints 500 MB", ours, "a pipe through `tee`", peer.seconds, 0.5)

    costs = []
    for count in [4_000, 16_000]:
        outputs = json.dumps([f"o{count}/{number}" for number in range(count)])
        run = f"cd o{count}; seq 0 {count - 1} | xargs touch"
        Path("stagelog.toml").write_text(f'stage.o{count} = {{ run = "{run}", out = {outputs} }}')
        costs.append(timed("stagelog run --force", 1))
    row("`run` of a stage with 16,000 outputs", costs[1], "4 times one with 4,000", 4 * costs[0].seconds, 0.8)


def at_size(events: int) -> dict[str, Cost]:
    """In a new ledger, which is removed again."""
    admit = "stagelog key add $(stagelog key new --key ../operator.pem) --role operator,log"
    anew, append = f"rm -rf .stagelog; stagelog init; {admit}", "stagelog append events --key ../operator.pem"
    shell(f"{anew}; python $BENCHES/inputs.py events {events}; sync -f .")
    costs = {"append": once(append) if events > MILLION else timed(append, before=anew)}
    costs["verify"] = once("stagelog verify") if events > MILLION else timed("stagelog verify")
    costs["foreign"] = timed("stagelog verify .") if events == MILLION else costs["verify"]
    shell("stagelog verify . --keep seen")
    more = "head -1000 events | stagelog append"
    costs["verify --since"] = timed("stagelog verify . --since seen --keep seen", 10, before=more)
    costs["record"], costs["status"] = timed(TRIVIAL, 100), timed("stagelog status", 30)
    # A killed writer leaves the seal as it was before its appends.
    shell(f"cp .stagelog/seal old; {more}; mv old .stagelog/seal")
    costs["kill"] = once("stagelog status")
    shell("rm -r .stagelog/index")
    costs["rebuild"] = once("stagelog status")
    for part in ["journal", "log", "index"]:
        costs[part] = Cost(0, int(shell(f"du -sb .stagelog/{part}").split()[0]) / 1e6)
    shell("rm -rf .stagelog events seen*")
    return costs


SIZES: dict[int, dict[str, Cost]] = {}


def long_ledgers() -> None:
    SIZES.update((events, at_size(events)) for events in [10_000, 100_000, MILLION])
    measure_limits()
    rates, large = LIMITS, SIZES[MILLION]
    shell("stagelog init")
    for command, new in [("record", timed(TRIVIAL, 100)), ("status", timed("stagelog status", 30))]:
        row(f"`{command}` on 1M events", large[command], "a new ledger", new.seconds, 1 / 1.5)
    signing = MILLION / rates["sign"]
    row(
        "`append` of 1M events",
        large["append"],
        "one core's signing",
        signing,
        0.8,
        ("signing on all cores", signing / rates["cores"]),
    )
    strict, batches = (
        MILLION / rates["verify_strict_all_cores"],
        MILLION / rates["verify_batch"] / rates["cores"],
    )
    row(
        "`verify` of 1M events",
        large["verify"],
        "`verify_strict` on all cores",
        strict,
        3,
        ("batches on all cores", batches),
    )
    row(
        "the same as an auditor, who reads no sled log",
        large["foreign"],
        "the same",
        strict,
        3,
        ("batches on all cores", batches),
    )
    work = "`verify --since --keep`, 1,000 new events on 1M"
    row(work, large["verify --since"], "a whole `verify`", large["foreign"].seconds, 50)


def longest_ledger() -> None:
    SIZES[10 * MILLION] = at_size(10 * MILLION)


def server() -> None:
    shell("stagelog init; stagelog key add $(stagelog key new --key ../operator.pem)")
    with subprocess.Popen(
        ["stagelog", "serve", "--listen", "127.0.0.1:0", "--rate", "9999999"],
        stdout=subprocess.PIPE,
        text=True,
    ) as serving:
        assert serving.stdout
        try:
            address = serving.stdout.readline().strip().removeprefix("http://")
            load = json.loads(shell(f"gauge load {address} ../operator.pem 256 1000"))
            kilobytes = int(Path(f"/proc/{serving.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        finally:
            serving.kill()
    assert json.loads(shell("stagelog verify --json"))["events"] == load["events"] + 2
    waits = f"p50 {duration(load['p50_seconds'])}, p99 {duration(load['p99_seconds'])}"
    work = f"`serve`, 256 clients: {load['events']:,} events, at {load['rate']:,.0f} a second, {waits}"
    ours, strict = (
        Cost(load["events"] / load["rate"], kilobytes / 1000),
        load["events"] / LIMITS["verify_strict"],
    )
    row(
        work,
        ours,
        "one core's `verify_strict`",
        strict,
        0.7,
        ("that on all cores", load["events"] / LIMITS["verify_strict_all_cores"]),
    )


def print_sizes() -> None:
    commands = ["append", "verify", "verify --since", "record", "status", "kill", "rebuild"]
    print("\n| Events | `append` | `verify` | `verify --since` | `record` | `status` | ", end="")
    print(f"After a kill | Indexing anew | Journal | sled | Index |\n|{'---|' * 11}")
    for events, costs in SIZES.items():
        cells = [
            f"{duration(costs[command].seconds)}, {costs[command].megabytes:.0f} MB" for command in commands
        ]
        cells += [f"{costs[part].megabytes:,.0f} MB" for part in ["journal", "log", "index"]]
        print(f"| {events:,} | {' | '.join(cells)} |")


def main(names: list[str]) -> None:
    works = [
        short_commands,
        large_files,
        small_files,
        nothing_to_do,
        long_ledgers,
        longest_ledger,
        server,
        features,
        diff,
        parquet,
        profile,
        checkpoints,
        large_inputs,
        busy_year,
    ]
    known = {work.__name__.replace("_", "-"): work for work in works}
    if not set(names) <= set(known):
        sys.exit(f"choose from {', '.join(known)}")
    print("| Work | stagelog | Peer | Speed | Target | Share of the limit |\n|---|---|---|---|---|---|")
    for name in names or known:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(STAGELOG_KEY=f"{scratch}/key.pem", DVC_SITE_CACHE_DIR=f"{scratch}/dvc")
            os.mkdir(f"{scratch}/project")
            os.chdir(f"{scratch}/project")
            measure_limits()
            known[name]()
    if SIZES:
        print_sizes()
    rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in LIMITS.items())
    print(f"\nThe host's limits, for a second: {rates}")


main(sys.argv[1:])
