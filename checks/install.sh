#!/usr/bin/env bash
# Install the last commit in two ways, each into a clean environment, and run the main job elsewhere.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" source
"$python" -m build --outdir dist source > build.log  # builds the wheel from the sdist

for target in "$scratch"/dist/*.whl "git+file://$repository"; do
    rm -rf env runs
    "$python" -m venv env
    env/bin/pip install --quiet --disable-pip-version-check -c source/constraints.txt "$target"
    env/bin/llmcal score --config demo --limit 40
    test -s runs/demo/report.html
    packages=$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    test -f "$packages/llmcal/py.typed"
    test ! -e "$packages/tasks"
    test ! -e "$packages/configs"
    echo "works: $target"
done

# The line in docs/python.md must be enough to apply a probe, with no torch.
rm -rf env
"$python" -m venv env
(cd source && PATH="$scratch/env/bin:$PATH" PIP_QUIET=1 bash -ec "$(grep '^pip install --no-deps' docs/python.md)")
samples=source/tests/formats/v2
env/bin/llmcal predict --calibrator $samples/calibrator-probe.json $samples/labels.parquet --out answers.json
env/bin/python - "$samples" <<'PYTHON'
import importlib.util, json, math, sys

assert not importlib.util.find_spec("torch")
expected = json.load(open(f"{sys.argv[1]}/predictions.json"))["calibrator-probe.json"]["confidence"]
found = [row["confidence"] for row in json.load(open("answers.json"))]
assert all(math.isclose(*pair) for pair in zip(found, expected, strict=True))
PYTHON
echo "works: a probe without torch"
