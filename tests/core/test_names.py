"""A type's name means one thing in the whole project."""

import ast
import collections

from tests.support import ROOT


def test_no_public_class_name_is_defined_twice():
    places = collections.defaultdict(list)
    for folder in ("lorapod", "ai-toolkit"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    places[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")

    assert "JobError" in places
    duplicates = {name: where for name, where in places.items() if len(where) > 1}
    assert duplicates == {}
