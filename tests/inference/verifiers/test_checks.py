"""The parsers, called directly. `test_checker.py` covers their process."""

import json
import socket

import pytest

from gnusnode.inference.verifiers.checks.code import check_python, check_sql
from gnusnode.inference.verifiers.checks.json_text import check_json, mend_json

TABLES = """Use these tables.
CREATE TABLE singer (id INT PRIMARY KEY, name VARCHAR(20) DEFAULT ':)', age INT)
and also
create table if not exists "concert hall" (
  id INT, -- its number (never reused
  singer INT REFERENCES singer(id)
);"""


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"const": 3}}, 4, 3),
        ({"if": {"minimum": 10}, "then": {"multipleOf": 5}}, 15, 16),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 3),
        ({"propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"pattern": r"^\d+$"}, "12", "١٢"),
        ({"pattern": r"^\p{L}+$"}, "été", "e1"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "2024-02-29 late"),
        ({"format": "duration"}, "P1D", "1 day"),
        ({"format": "email"}, "a@example.org", "a.example.org"),
        ({"format": "uri"}, "urn:a:b", "no uri"),
        ({"format": "ipv4"}, "127.0.0.1", "127.0.0.256"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"enum": [1]}}}, 1, 2),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}]}, [1], [2]),
        ({"$schema": "urn:our:dialect", "type": "string"}, "a", 1),
    ],
)
def test_the_whole_schema_is_enforced(schema, good, bad):
    assert check_json(json.dumps(good), json.dumps(schema)).ok
    found = check_json(json.dumps(bad), json.dumps(schema))
    assert not found.ok and found.failure_kind


@pytest.mark.parametrize("text", ["", '{"a": 1', "NaN", "{} {}", "[" * 100_000])
def test_what_is_not_json_fails(text):
    assert check_json(text, "").failure_kind == "json syntax"


def test_a_complaint_names_the_rule_and_not_the_value():
    schema = json.dumps({"properties": {"age": {"maximum": 150}}})
    first, second = (check_json(json.dumps({"age": age}), schema) for age in (200, 300))
    assert "/age" in first.detail and "200" in first.detail
    assert first.failure_kind == second.failure_kind


def test_a_reference_outside_the_schema_is_never_followed(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        served = f"http://127.0.0.1:{server.getsockname()[1]}/any.json"
        for address in served, (tmp_path / "any.json").as_uri():
            found = check_json("1", json.dumps({"$ref": address}))
            assert not found.ok and found.detail.startswith("Not checked")
        with pytest.raises(BlockingIOError):
            server.accept()


def test_mending_closes_what_was_cut():
    assert json.loads(mend_json('{"town": "Zürich", "tags": ["a",')) == {
        "town": "Zürich",
        "tags": ["a"],
    }


@pytest.mark.parametrize("code", ["def f(:", "return 1", "if x:\npass", "a\0", "(" * 5000])
def test_python_that_does_not_compile_fails(code):
    assert check_python(code, "").failure_kind.startswith("python")


def test_python_is_never_run(tmp_path):
    assert check_python(f"    open({str(tmp_path / 'ran')!r}, 'w')\n", "").ok
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "code",
    [
        "SELECT name FROM singer WHERE name = 'a;b'; -- done",
        'SELECT count(*) FROM "concert hall" h JOIN singer s ON s.id = h.singer',
        "SELECT name FROM singer WHERE age > ?",
        "CREATE TABLE fan (name TEXT); INSERT INTO fan VALUES ('x'); SELECT name FROM fan;",
        "CREATE TABLE old AS SELECT * FROM singer; SELECT age FROM old",
        "CREATE TABLE singer (id INT); SELECT age FROM singer",
        "EXPLAIN QUERY PLAN SELECT 1",
    ],
)
def test_sql_that_fits_the_prompts_tables_passes(code):
    assert check_sql(code, TABLES).ok


@pytest.mark.parametrize(
    ("code", "failure_kind"),
    [
        ("SELECT height FROM singer", "sql no such column"),
        ("SELECT height FROM singer WHERE age > ?", "sql no such column"),
        ("SELECT 1; SELECT * FROM song", "sql no such table"),
        ('SELECT id FROM singer, "concert hall"', "sql ambiguous column name"),
        ("SELECT FROM singer", "sql syntax"),
        ("The query is simple.", "sql syntax"),
        ("-- nothing", "sql empty"),
    ],
)
def test_sql_that_does_not_fit_them_fails(code, failure_kind):
    assert check_sql(code, TABLES).failure_kind == failure_kind


def test_with_no_tables_in_the_prompt_only_syntax_counts():
    assert check_sql("SELECT a FROM b", "").ok
    assert not check_sql("SELECT a FROM b WHERE", "").ok


def test_sql_is_never_run(tmp_path):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    files = f"ATTACH '{tmp_path}/a.db' AS a; VACUUM INTO '{tmp_path}/b.db'"
    assert check_sql(f"{endless}; {files}; CREATE TABLE big AS {endless}", TABLES).ok
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ['"a(b"', '"a--b"'])
def test_no_name_gets_a_tables_query_run(name):
    assert check_sql(f"CREATE TABLE {name} AS SELECT 1", TABLES).detail == "SQL parses."


def test_views_and_altered_tables_are_known_to_later_statements():
    code = "CREATE VIEW v AS SELECT age FROM singer; ALTER TABLE singer ADD height INT;"
    assert check_sql(f"{code} SELECT height FROM singer, v", TABLES).ok
    assert not check_sql(f"{code} SELECT height FROM v", TABLES).ok
