"""Plant a seeded sample of faults in the code that the guarantees rest on, and count those that tests catch.

pyproject.toml lists that code and those tests. `mutmut show NAME` prints a survivor's change.
"""

import argparse
import random
import subprocess
import sys
import tomllib
from pathlib import Path

from mutmut.mutation.file_mutation import mutate_file_contents

TARGET = 0.85
MUTMUT = [sys.executable, "-m", "mutmut"]


def mutants_of(path: Path) -> list[str]:
    module = ".".join(path.with_suffix("").parts)
    return [f"{module}.{name}" for name in mutate_file_contents(str(path), path.read_text()).mutant_names]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    patterns = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["mutmut"]["only_mutate"]
    names = [
        name for pattern in patterns for path in sorted(Path().glob(pattern)) for name in mutants_of(path)
    ]
    sample = sorted(random.Random(arguments.seed).sample(names, arguments.sample))
    subprocess.run([*MUTMUT, "run", *sample], check=True)
    lines = subprocess.check_output([*MUTMUT, "results", "--all", "true"], text=True).splitlines()
    status = dict(line.strip().split(": ") for line in lines)
    survivors = [name for name in sample if status[name] not in ("killed", "timeout")]
    print(*(f"{status[name]}: {name}" for name in survivors), sep="\n")
    share = 1 - len(survivors) / len(sample)
    print(f"The tests caught {share:.1%} of {len(sample)} mutants, drawn from {len(names):,}.")
    sys.exit(share < TARGET)
