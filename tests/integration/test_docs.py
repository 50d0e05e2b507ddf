"""Runs the docs' commands and examples, and checks that every key, status and table is documented."""

import dataclasses
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.command_line import REPOSITORY_ROOT
from tests.support.command_reference import generate_command_reference
from tests.support.dependencies import report_missing
from tests.support.samples import save_model, write_file
from tvmci.dashboard.app import ROUTES
from tvmci.model.alert import AlertKind
from tvmci.model.comparison import Verdict
from tvmci.planning import suite_file
from tvmci.planning.known_failures import read_known_failures
from tvmci.reports import diagnosis_documents, documents
from tvmci.store import schema
from tvmci_worker.protocol.resources import Device
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.target_parser import parse_target
from tvmci_worker.runner.targets import resolve_target_map

BATCHED_GRAPH = "(float[batch, 3] x) => (float[batch, 3] y) { y = Tanh(x) }"
ARCHITECTURE_ROOTS = [REPOSITORY_ROOT / "orchestrator/tvmci", REPOSITORY_ROOT / "workers/tvmci_worker"]


def read_page(name):
    return (REPOSITORY_ROOT / name).read_text()


def list_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL)


def list_field_names(*dataclass_types):
    return [field.name for dataclass_type in dataclass_types for field in dataclasses.fields(dataclass_type)]


def test_the_command_reference_is_current():
    assert read_page("docs/commands.md") == generate_command_reference()


def test_the_readmes_commands_work(tvmci, toolchains):
    if not shutil.which("nvcc"):
        report_missing("nvcc")
    save_model("model.onnx", BATCHED_GRAPH)
    for line in list_code_blocks("README.md", "sh")[2].splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        if arguments[0] == "compare":
            # Whether it is slower depends on the clock, so the exit code must follow from the verdict.
            finished = tvmci(*arguments, "--json=-")
            [comparison] = finished.json["comparisons"]
            assert (comparison["base"]["status"], comparison["head"]["status"]) == ("pass", "pass")
            assert comparison["ratio"] > 0
            expected_exit_code = 1 if comparison["verdict"] == "slower" else 0
        else:
            finished = tvmci(*arguments)
            expected_exit_code = 1 if "builtin:onnx-node" in arguments else 0  # TVM fails some of these
        assert finished.exit_code == expected_exit_code, (line, finished.stderr)


def test_the_readmes_python_works(initialized_home):
    save_model("model.onnx", BATCHED_GRAPH)
    [source] = list_code_blocks("README.md", "python")
    exit_code, status, median_s = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert (exit_code, status) == ("0", "pass")
    assert float(median_s) > 0


def test_the_example_suite_and_query_work(tvmci, private_home):
    save_model("models/m.onnx", BATCHED_GRAPH)
    suite, known_failures = list_code_blocks("docs/suite-file.md", "toml")[:2]
    write_file("tvmci.toml", suite + list_code_blocks("docs/pipelines.md", "toml")[0])
    write_file("example.py", list_code_blocks("docs/workloads.md", "python")[0])

    finished = tvmci("run", "tvmci.toml", "example.py", "-k", "mlp or m[ or example", "--json", "-")

    assert finished.exit_code == 0
    assert finished.json["counts"] == {"pass": 6, "built": 5}
    with closing(sqlite3.connect(private_home / "tvmci.db")) as connection:
        rows = connection.execute(list_code_blocks("docs/database.md", "sql")[0]).fetchall()
    assert len(rows) == 1
    assert len(read_known_failures(write_file("known.toml", known_failures))) == 2


def test_the_example_tests_work(tvmci):
    write_file("checks/tvmci.toml", list_code_blocks("docs/pytest.md", "toml")[0] + '[targets]\ncpu = "llvm"')
    write_file("checks/tests/test_it.py", list_code_blocks("docs/pytest.md", "python")[0])
    assert tvmci("test", "checks/tvmci.toml", "--json=-").json["counts"] == {"pass": 3}


def test_every_form_of_target_in_the_docs_is_valid():
    section = read_page("docs/targets.md").split("## Target maps")[0]
    targets = re.findall(r"^\| [\w ]+ \| `(.*)` \|$", section, re.MULTILINE)
    assert len(targets) == 9
    for text in targets:
        assert resolve_target_map(parse_target(text, text).tree)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/suite-file.md", [*suite_file.Suite.model_fields, *suite_file.WorkloadTable.model_fields]),
        ("docs/toolchains.md", sorted(set(suite_file.ToolchainTable.model_fields) - {"spec"})),
        ("docs/pytest.md", suite_file.PytestTable.model_fields),
        ("docs/pipelines.md", suite_file.PipelineTable.model_fields),
        ("docs/boards.md", suite_file.BoardTable.model_fields),
        ("docs/targets.md", list_field_names(Device)),
        ("docs/checking.md", Status),
        ("docs/database.md", schema.metadata.tables),
        (
            "docs/reports.md",
            list_field_names(documents.RunReport, documents.ResultDocument, documents.ComparisonDocument),
        ),
        (
            "docs/diagnosis.md",
            list_field_names(
                diagnosis_documents.StepDocument,
                diagnosis_documents.BisectionDocument,
                diagnosis_documents.KernelDocument,
                diagnosis_documents.DiffDocument,
                diagnosis_documents.ExplanationDocument,
                diagnosis_documents.ReductionDocument,
                diagnosis_documents.ReproducerDocument,
            ),
        ),
        ("docs/comparing.md", Verdict),
        ("docs/nightly.md", AlertKind),
        ("docs/dashboard.md", [route.path for route in ROUTES]),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = read_page(page)
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_architecture_names_only_files_that_exist():
    for path in re.findall(r"`([a-z_/]+(?:/|\.py))`", read_page("docs/architecture.md")):
        assert any(any(root.rglob(path)) for root in ARCHITECTURE_ROOTS), path


def test_links_lead_to_existing_files_and_headings():
    for page in [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
            destination = page.parent / link if link else page
            assert destination.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", destination.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {link}#{anchor}"
