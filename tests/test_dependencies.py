import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_the_dependencies_are_what_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = project["dependencies"] + extras["audio"] + extras["images"]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    used = {name.partition(".")[0] for path in (ROOT / "src").rglob("*.py") for name in imported(path)}
    used = {{"yaml": "pyyaml", "PIL": "pillow"}.get(name, name) for name in used}
    # torch brings Triton, and the native module imports nanobind's back end.
    assert used - sys.stdlib_module_names - {"headlong", "triton"} == declared - {"nanobind_backend"}
