import json

import pytest

from gnusnode.base.errors import BadRequest
from gnusnode.teaching.examples.example import Example, assistant_message
from gnusnode.teaching.examples.tables.rows import as_rows, mistyped
from gnusnode.teaching.examples.tables.table_job import INPUTS, TableJob

OUTPUTS = {
    "Topic": {"type": "string", "enum": ["repair", "west", "tier 1"]},
    "Urgent": {"type": "boolean"},
    "Cost": {"type": "integer"},
}
JOB = TableJob(None, {INPUTS: ["Message"]}).changed(OUTPUTS, None)
USUAL = {"Topic": "repair", "Urgent": False, "Cost": 2}


def posted(answer):
    return Example("", "", JOB.request("text"), assistant_message(json.dumps(answer)))


def test_an_answer_is_read_as_a_row_and_may_widen_the_job():
    spelled = {"cost": "2", "URGENT": "no", "Topic": " Repair"}
    new = [USUAL | {"Topic": "billing", "Cost": "1,5"}, USUAL | {"Topic": "Billing", "Cost": 1.5}]
    job, rows = as_rows(JOB, [*map(posted, [spelled, *new])])
    billing = USUAL | {"Topic": "billing", "Cost": 1.5}
    assert [row.content for row in rows] == [*map(json.dumps, [USUAL, billing, billing])]
    assert job.outputs["Topic"]["enum"][3:] == ["billing"] and "billing" in job.system
    assert all(TableJob.of(row) == job for row in rows)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("repair", "no fields"),
        ({"Topic": "repair", "Cost": 2}, "lacks `Urgent`"),
        (USUAL | {"Urgent": "maybe"}, "a yes or no"),
        (USUAL | {"Topic": ["repair"]}, "a choice"),
        (USUAL | {"Cost": "1,234"}, "JSON number"),
    ],
)
def test_an_answer_that_no_row_could_have_is_refused_by_its_cause(answer, cause):
    with pytest.raises(BadRequest, match=cause):
        as_rows(JOB, [posted(answer)])


def test_only_a_rare_label_one_slip_from_another_is_taken_for_mistyped():
    slips = ["repiar", "repai", "rrepair", "repoir"]
    labels = [*slips, "east", "tier 2", "repair", *["wesp"] * 3]
    examples = [posted(USUAL | {"Topic": label}) for label in labels]
    assert [labels[at] for at, _ in mistyped(JOB, examples, known=JOB)] == slips
