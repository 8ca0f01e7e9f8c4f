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
