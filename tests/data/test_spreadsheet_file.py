import datetime
import zipfile

import pytest
from openpyxl import Workbook

from tests.data.projects import read, refusal, turn_contents, warnings_in
from workbench.data import spreadsheet_file

HEADER = ["question", "answer"]


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def rewrite(path, old, new):
    """Change the first sheet's XML, to get what other programs write."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    assert old in members[name]
    members[name] = members[name].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_table_below_a_title_and_beside_a_margin(tmp_path):
    rows = [
        ["Export"],
        [],
        [None, " Question", "ANSWER", "note"],
        [None, " a\nb ", "007"],
        [],
        [None, "c", 2],
    ]
    workbook(data=rows).save(tmp_path / "a.xlsx")
    assert turn_contents(tmp_path, "a.xlsx") == [[" a\nb ", "007"], ["c", "2"]]
    assert [row.line for row in read(tmp_path, "a.xlsx")[0]] == [4, 6]


@pytest.mark.parametrize(
    ("value", "number_format", "text", "warning"),
    [
        (7.0, "General", "7", ""),
        (0.1 + 0.2, "General", "0.3", ""),
        (1e-7, "General", "0.0000001", ""),
        (7, "000", "007", ""),
        (1.5, "0.00", "1.50", ""),
        (-1234567, "#,##0", "-1,234,567", ""),
        (0.125, "0.0%", "12.5%", ""),
        (2.675, "0.00", "2.68", "rounded"),
        (1.5, '"$"0.00', "1.5", "read without it"),
        (True, "General", "TRUE", ""),
        ("a_x000D_\nb", "General", "a\r\nb", ""),
        (datetime.datetime(2024, 2, 1), "dd/mm/yy", "2024-02-01", "dates and times"),
        (datetime.time(9, 30), "h:mm", "09:30:00", "dates and times"),
    ],
)
def test_a_cell_is_read_as_it_is_shown_or_with_a_warning(tmp_path, value, number_format, text, warning):
    book = workbook(data=[HEADER, ["q", value]])
    book["data"]["B2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert turn_contents(tmp_path, "a.xlsx") == [["q", text]]
    warned = warnings_in(tmp_path, "a.xlsx")
    assert warning in warned and bool(warning) == bool(warned)


def test_a_formula_gives_its_saved_result_and_spoils_only_a_column_that_is_used(tmp_path):
    rows = [[*HEADER, "check"], ["q", "=1+1", "#N/A"], ["r", "#DIV/0!"]]
    workbook(data=rows).save(tmp_path / "a.xlsx")
    error = refusal(read, tmp_path, "a.xlsx")
    assert "a.xlsx:2: holds the formula in B2, which has never been calculated" in error
    assert "a.xlsx:3: holds the spreadsheet's error #DIV/0! in B3" in error
    rewrite(tmp_path / "a.xlsx", b"<f>1+1</f><v />", b"<f>1+1</f><v>2</v>")
    assert turn_contents(tmp_path, "a.xlsx", skip_bad_rows=True) == [["q", "2"]]
    assert "#N/A in C2" in refusal(read, tmp_path, "a.xlsx", format={"response": "{{ check }}"})


def test_merged_cells_hold_for_each_row_and_hidden_rows_are_warned_of(tmp_path):
    book = workbook(data=[["system", *HEADER], ["s", "a", "b"], [None, "c", "d"], [None, "e", "f"]])
    book["data"].merge_cells("A2:A3")
    book["data"].row_dimensions[3].hidden = True
    book.save(tmp_path / "a.xlsx")
    assert turn_contents(tmp_path, "a.xlsx") == [["s", "a", "b"], ["s", "c", "d"], ["e", "f"]]
    assert "hidden or filtered out" in warnings_in(tmp_path, "a.xlsx")


def test_the_sheet_with_data_is_chosen_unless_one_is_named(tmp_path):
    sheets = {"about": [["Made on Monday"]], "train": [HEADER, ["a", "b"]], "test": [HEADER, ["c", "d"]]}
    workbook(**sheets, blank=[]).save(tmp_path / "a.xlsx")
    assert turn_contents(tmp_path, "a.xlsx") == [["a", "b"]]
    assert "the sheet 'train' is read, and not 'about', 'test'\n" in warnings_in(tmp_path, "a.xlsx")
    assert turn_contents(tmp_path, "a.xlsx:test") == [["c", "d"]]
    assert not warnings_in(tmp_path, "a.xlsx:test")
    assert "Its sheets are about, train, test, blank" in refusal(read, tmp_path, "a.xlsx:dev")


def test_a_recorded_size_that_is_too_small_loses_no_row(tmp_path):
    workbook(data=[HEADER, ["a", "b"], ["c", "d"]]).save(tmp_path / "a.xlsx")
    rewrite(tmp_path / "a.xlsx", b'ref="A1:B3"', b'ref="A1:A2"')
    assert turn_contents(tmp_path, "a.xlsx") == [["a", "b"], ["c", "d"]]


def test_a_workbook_that_is_damaged_empty_or_too_large(tmp_path, monkeypatch):
    workbook(data=[]).save(tmp_path / "a.xlsx")
    assert "has no rows" in refusal(read, tmp_path, "a.xlsx")
    rewrite(tmp_path / "a.xlsx", b"</worksheet>", b"</wor")
    assert "a.xlsx: not a readable Excel workbook" in refusal(read, tmp_path, "a.xlsx")
    monkeypatch.setattr(spreadsheet_file, "MAX_UNPACKED_BYTES", 1000)
    assert "more than the limit" in refusal(read, tmp_path, "a.xlsx")
