"""Time the working tree beside a commit, warm, and list what has become slower.

python compare.py COMMIT [NAME ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from real_tables import MANY_LEVELS, TABLES, ours, read
from workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
NOTABLE = 1.15
ROUNDS = 3  # One process can be half as slow again as the next, for all its life.
NAMES = [*WORKLOADS, *TABLES, *(f"{name}_dummies" for name in TABLES if name not in MANY_LEVELS)]


def seconds_here(name):
    from measure import warm

    import logitax as lgx

    if name in WORKLOADS:
        return warm(WORKLOADS[name](0))[1]
    frame, work = read(name.removesuffix("_dummies"))
    return ours(lgx.Encoder.of(frame)(frame) if name in TABLES else work.X.toarray(), work)[0]


def seconds_with(source, name):
    """In a process of its own. NaN if that version cannot do the job."""
    command = [sys.executable, "-c", f"import compare; print(compare.seconds_here({name!r}))"]
    path = os.pathsep.join(map(str, (source, Path(__file__).parent)))
    done = subprocess.run(command, env=os.environ | dict(PYTHONPATH=path), capture_output=True)
    if done.returncode and source == ROOT / "src":
        raise SystemExit(f"{name} failed:\n{done.stderr.decode()}")
    return float("nan") if done.returncode else float(done.stdout.split()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    options, slower = parser.parse_args(), []
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown names {sorted(unknown)}; choose from {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in options.names:
            sources = Path(folder) / "src", ROOT / "src"
            rounds = [[seconds_with(source, name) for source in sources] for _ in range(ROUNDS)]
            then, now = map(min, zip(*rounds, strict=True))
            print(
                f"{name:18}{1e3 * then:10.2f} ms{1e3 * now:10.2f} ms{now / then:7.2f}x", flush=True
            )
            slower += [name] * (now > NOTABLE * then)
    print(f"Over {NOTABLE} times slower: {', '.join(slower) or 'none'}")
