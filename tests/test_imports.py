"""The order among modules, of which `make lint` checks only that among packages; and what a command imports."""

import subprocess
import sys

import pytest

import freezeframe


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those for type checking."""
    graph = pytest.importorskip("grimp").build_graph("freezeframe", cache_dir=None)
    for module in graph.find_modules_directly_imported_by("freezeframe"):  # It resolves its public names on first use.
        graph.remove_import(importer="freezeframe", imported=module)
    imports = [(module, one) for module in graph.modules for one in graph.find_modules_directly_imported_by(module)]
    assert ("freezeframe.api.loading", "freezeframe.inference.embedder") in imports
    ways_back = [graph.find_shortest_chain(imported, importer) for importer, imported in imports]
    assert list(filter(None, ways_back)) == []


def test_a_search_imports_no_library_that_only_other_models_need(trained, clips):
    freezeframe.make_index(trained, clips.parent, "index")
    program = "import sys, freezeframe; freezeframe.open_index('index').search('a clip'); print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in imported
    assert not {"torchvision", "transformers", "torch._dynamo"}.intersection(imported)
