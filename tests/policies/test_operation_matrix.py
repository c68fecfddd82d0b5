"""Every operation on every kind of policy does what the documented matrix says."""

import json

import pytest

import deftly
from benchmarks.common import RESULTS_DIRECTORY
from benchmarks.policies.operation_matrix import KINDS, OPERATIONS, run_operation
from deftly.hub import SENTENCE_MODEL, PretrainedModel


def read_rows(name):
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text())["rows"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_operation_works_or_gives_its_documented_reason(kind, operation, directory, quickly):
    if kind in ("Camera, transformer", "With adapters"):
        try:
            PretrainedModel.from_name(SENTENCE_MODEL)
        except deftly.InputError as error:
            pytest.skip(str(error))
    reasons = {f"no ({number})": text for number, text in read_rows("operation_refusals")} | {"yes": None}
    cells = {row[0]: row[1:] for row in read_rows("operation_matrix")}
    assert run_operation(kind, operation, directory) == reasons[cells[kind][OPERATIONS.index(operation)]]


def test_most_pairs_work():
    cells = [cell for row in read_rows("operation_matrix") for cell in row[1:]]
    assert cells.count("yes") >= 0.85 * len(KINDS) * len(OPERATIONS)
