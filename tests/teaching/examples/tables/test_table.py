"""Tables as people save them, read as examples, and written back."""

import csv
import datetime
import json

import openpyxl
import pytest

from gnusnode.teaching.examples.example import ExampleError
from gnusnode.teaching.examples.files import open_table, read_files
from gnusnode.teaching.examples.judge import judge
from gnusnode.teaching.examples.tables.applying import Application, open_journal
from gnusnode.teaching.examples.tables.table import Cell
from gnusnode.teaching.examples.tables.table_job import TableJob, TableOptions
from gnusnode.teaching.examples.tables.writing import write_table

CLEAN = """ticket,text,topic,price,urgent,zip
T-901,Un café crème à 3.5 s'il vous plaît,drinks,3.5,no,01067
T-902,"Où est mon colis, payé 1250.75 ?",delivery,1250.75,yes,01067
T-903,Deux thés glacés,drinks,,no,10115
T-904,Déjà 12 jours de retard,delivery,12,yes,10115
"""
ROWS = list(csv.reader(CLEAN.splitlines()))


def saved(tmp_path, text, name="jobs.csv", encoding="utf-8"):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    return path


def pairs(path, *arguments, **options):
    read = read_files([path], *arguments, **options)
    return [(each.question, each.answer and json.loads(each.content)) for each in read.examples]


def test_each_outputs_type_is_worked_out_and_told(tmp_path):
    read = read_files([saved(tmp_path, CLEAN)])
    assert read.notes == [
        "Input: text.",
        "Output: topic, a choice of 2 labels (delivery, drinks).",
        "Output: price, a number, which may be empty, as in 1 of 4 rows.",
        "Output: urgent, a yes or no.",
        "Output: zip, a choice of 2 labels (01067, 10115).",
        "Left out: ticket, since its values hardly repeat, and are not in the input. "
        "--output takes it all the same.",
    ]
    answer = {"topic": "drinks", "price": None, "urgent": False, "zip": "10115"}
    assert json.loads(read.examples[2].content) == answer
    assert read.job.outputs["price"] == {"type": ["number", "null"]}


GERMAN = "".join(
    ";".join([*row[:3], row[3].replace(".", ",").replace("1250", "1.250"), *row[4:]]) + "\r\n"
    for row in ROWS
)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r"), "utf-8-sig"),
        (GERMAN, "cp1252"),
        ("sep=;\n" + GERMAN + ";;;;;\n", "utf-8"),
        ("".join("\t".join(row) + "\r\n" for row in ROWS), "utf-16"),
        ("Tickets of May\nExported:,today\n\n" + CLEAN.replace("\n", "\n\n"), "utf-8"),
        (CLEAN.replace("glacés,drinks", "glacés, DRINKS ").replace(",yes", ",TRUE"), "utf-8"),
        (CLEAN.removeprefix("ticket") + "Total,,,1266.25,,\n", "utf-8"),
        (f"```csv\n{CLEAN}```\n", "utf-8"),
    ],
)
def test_a_text_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert pairs(saved(tmp_path, text, "other.csv", encoding)) == pairs(saved(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Wo bleibt meine Bestellung für die Größe M?", "cp1252"),
        ("¿Dónde está mi pedido, señor?", "cp1252"),
        ("Não recebi a devolução", "cp1252"),
        ("It\N{RIGHT SINGLE QUOTATION MARK}s £5 more than the price on your website", "cp1252"),
        ("Gdzie jest moja przesyłka? Proszę o odpowiedź, dziękuję", "cp1250"),
        ("Здравствуйте, где моя посылка? Жду уже неделю", "cp1251"),
        ("注文した商品がまだ届いていません", "cp932"),
    ],
)
def test_a_code_page_is_found_and_told(tmp_path, text, encoding):
    table = open_table(saved(tmp_path, f"text;topic\n{text};late\n", encoding=encoding))
    assert next(table.rows()).text("text") == text
    assert "save it as UTF-8" in table.notes[0]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".json", ".jsonl"])
def test_a_table_is_written_in_each_form_and_reads_back(tmp_path, suffix):
    path = saved(tmp_path, CLEAN.replace("Deux", "=Deux"))
    table, out = open_table(path), tmp_path / f"out{suffix}"
    write_table(out, table.columns, (row.cells for row in table.rows()), table)
    assert pairs(out) == pairs(path)


def test_no_cell_becomes_a_formula_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-2.5"]
    like, out = open_table(saved(tmp_path, CLEAN)), tmp_path / "out.csv"
    write_table(out, ["=a"], ({"=a": Cell(text)} for text in texts), like)
    assert out.read_text().splitlines() == ["'=a", *(f"'{text}" for text in texts[:-1]), "-2.5"]


def test_a_workbooks_cells_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "About this export"
    sheet = book.create_sheet("Data")
    sheet.append(["Orders"])
    sheet.append(["topic", "day", "zip", "sum", "share"])
    sheet.append(["late", datetime.date(2024, 3, 1), 1067, 0.1 + 0.2, 0.07])
    sheet.append([None, datetime.datetime(2024, 3, 1, 9, 30), 10115, 2.0, True])
    sheet.merge_cells("A3:A4")
    sheet["C3"].number_format, sheet["E3"].number_format = "00000", "0%"
    book.save(tmp_path / "orders.xlsx")
    table = open_table(tmp_path / "orders.xlsx")
    assert [[*map(row.text, table.columns)] for row in table.rows()] == [
        ["late", "2024-03-01", "01067", "0.3", "7%"],
        ["late", "2024-03-01 09:30", "10115", "2", "true"],
    ]


def test_a_later_table_is_read_by_the_job_and_widens_it(tmp_path):
    first = read_files([saved(tmp_path, CLEAN)], TableOptions((), ["Topic"], "Sort the mail."))
    known = TableJob.of(first.examples[0])
    later = saved(tmp_path, "TOPIC;note;Text\nDrinks;a b;Tea\nrefund;c d;Pay\n;e f;Hm\n", "b.csv")
    answers = [("Tea", {"topic": "drinks"}), ("Pay", {"topic": "refund"}), ("Hm", None)]
    assert pairs(later, None, known, widen=False) == answers
    wider = read_files([later], None, known).job
    assert wider.system == "Sort the mail.\n- topic: delivery, drinks, refund"
    assert wider.restated(first.examples[0]).schema["properties"]["topic"]["enum"] == [
        *("delivery", "drinks", "", "refund")
    ]


def test_the_commas_of_a_lone_column_are_text(tmp_path):
    table = open_table(saved(tmp_path, 'text\nHi, you\nTea, please\n"So, no"\n'))
    assert [row.text("text") for row in table.rows()] == ["Hi, you", "Tea, please", "So, no"]


def test_several_inputs_make_one_message(tmp_path):
    path = saved(tmp_path, "a,b,c\nHi,there,x\n,you,y\n")
    assert [text for text, _ in pairs(path, TableOptions(["a", "b"]))] == [
        "a: Hi\nb: there",
        "b: you",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "subject,body,x\nA late box,My box is late,a\nNo tea,I got no pot,b\n",
            "`subject`, `body`",
        ),
        ("text;sum\nPay 1;1.500\nPay 2;2\n", "line 2: is 1.500 in `sum` 1.5 or 1500"),
        ("text,topic\nA box,a\nHi, you,b\nA pot,a\n", "line 3 has more cells"),
        ('text,topic\n"A box,a\nA pot,b\n', "line 2: check its quotes"),
        ("text,a,a\nA box,1,2\n", "two columns are named `a`"),
        ("text,topic\n", "no rows"),
    ],
)
def test_what_is_unclear_stops_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ExampleError, match=cause):
        read_files([saved(tmp_path, text)])


@pytest.mark.parametrize(
    ("values", "is_choice"),
    [
        (["billing", "lost parcel", "order_status", "sizes", "returns"], True),
        (["1 kg", "2 kg", "3 kg", "4 kg", "5 kg"], False),
        (["Lee, Al", "Lee, Bo", "Lee, Cy", "Lee, Di", "Lee, Ed"], False),
        ([f"We will call you {day}" for day in ("now", "soon", "late", "twice", "back")], False),
    ],
)
def test_labels_are_a_choice_however_few_repeat(tmp_path, values, is_choice):
    values, names = [*values, ""], ["Al", "Bo", "Cy", "Di", "Ed", "Flo"]
    rows = "".join(f"I am {n} Lee;{value}\n" for n, value in zip(names, values, strict=True))
    job = read_files([saved(tmp_path, f"text;kind\n{rows}")], TableOptions(["text"], ["kind"])).job
    assert ("enum" in job.outputs["kind"]) == is_choice


def test_no_other_column_stands_in_for_the_jobs_input(tmp_path):
    known = read_files([saved(tmp_path, CLEAN)]).job
    renamed = saved(tmp_path, CLEAN.replace("text", "body"))
    with pytest.raises(ExampleError, match=r"no column `text`.*--input"):
        read_files([renamed], None, known)
    assert len(pairs(renamed, TableOptions(["body"]), known)) == 4


def test_a_blank_that_the_job_cannot_give_is_not_judged(tmp_path):
    known = read_files([saved(tmp_path, CLEAN)]).job
    later = saved(tmp_path, "text,topic,price,urgent,zip\nTea,drinks,,,\n")
    [example] = read_files([later], None, known, widen=False).examples
    answer = {"topic": "drinks", "price": None, "urgent": True, "zip": "10115"}
    changes = {}, {"price": 2}, {"topic": "delivery"}
    rights = [judge(example, {"content": json.dumps(answer | each)}).right for each in changes]
    assert rights == [True, False, False]


@pytest.mark.parametrize(
    ("taught", "row", "out", "written"),
    [
        (GERMAN, "Tea;7", "out.csv", "12,5;;;0,9"),
        (GERMAN, "Tea;7.5", "out.csv", "12.5;;;0.9"),
        (GERMAN, "Tea;7", "out.jsonl", "12.5"),
        (CLEAN, "Tea;7,5", "out.tsv", "12,5"),
        (CLEAN, "Tea;7", "out.csv", "12.5;;;0.9"),
    ],
    ids=range(5),
)
def test_decimals_are_written_as_in_the_table_or_the_taught_one(
    tmp_path, taught, row, out, written
):
    job = read_files([saved(tmp_path, taught)]).job
    table = open_table(saved(tmp_path, f"text;size\n{row}\n"))
    with open_journal(tmp_path / "journal", "") as journal:
        journal.put("Tea", {"fields": {"price": 12.5}, "confidence": 0.9})
        Application(table, {"text": "text"}, "", 1, job, False, journal).write(
            tmp_path / out, print
        )
    assert written in (tmp_path / out).read_text()
