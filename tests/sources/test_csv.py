"""CSV and TSV: layouts, types, and what is ambiguous."""

import csv
import datetime
import decimal
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamfmt.errors import ColumnError, InputError
from tests.support.raw_input import put, read, same

ROWS = [{"id": 1, "name": "Ann, B", "price": 1234.5}, {"id": 2, "name": "two\nlines", "price": -0.25}]
CLEAN = 'id,name,price\n1,"Ann, B",1234.5\n2,"two\nlines",-0.25\n'
GERMAN = 'id;name;price\n1;Ann, B;1234,5\n2;"two\nlines";-0,25\n'
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "excel": CLEAN.replace("5\n", "5\r\n"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
    "title": f"Sales report\n{CLEAN}",
    "one-word title": f"Sales\n{GERMAN}",
    "title and gap": f"Sales, by name\n\n{CLEAN}",
    "title with a comma": f"Sales, by name\n{CLEAN}",
    "two titles": f"Sales\nFourth quarter\n\n{GERMAN}",
    "padded title": f"Sales;;\n;;\n{GERMAN}",
    "remarks": f"# exported: today, 5 pm\n# by: me\n{CLEAN}",
    "separator line": f"sep=;\n{GERMAN}",
    "spaces after commas": 'id, name, price\n1, "Ann, B", 1234.5\n2,"two\nlines", -0.25\n',
    "spaces in the header": CLEAN.replace("id,name", "id ,name "),
    "trailing delimiters": CLEAN.replace("price\n", "price,\n").replace("5\n", "5,\n"),
    "trailing delimiters below the header": CLEAN.replace("5\n", "5,\n"),
    "empty rows": f"{CLEAN},,\n\n,,\n",
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.fixture
def table(tmp_path):
    return lambda text, name="a.csv", **options: read(put(tmp_path / name, text), **options)


@pytest.mark.parametrize("way", SAVED)
def test_tables_as_people_save_them_read_like_a_clean_one(table, way):
    assert same(table(SAVED[way]).clean, ROWS)


def test_what_is_left_out_or_mended_is_told(table):
    assert table(SAVED["title"]).noted("'Sales report'")
    assert table(SAVED["empty rows"]).noted("all empty are left out: 2")
    assert table(SAVED["crlf"]).noted("stored as LF")
    assert table(SAVED["tabs"]).noted("decimal commas")
    assert table(CLEAN).notes == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.tuples(*[st.text('ab"\n\r,;\t é', max_size=6)] * 2), min_size=1, max_size=25),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    limit=st.integers(45, 120),
)
def test_what_the_csv_module_wrote_comes_back_wherever_it_is_cut(
    tmp_path_factory, texts, delimiter, quoting, limit
):
    rows = [("x", "n", "y"), ("\n", -1, ""), *((x, n, y) for n, (x, y) in enumerate(texts))]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    path = put(tmp_path_factory.getbasetemp() / "cuts.csv", text.getvalue())
    assert read(path, max_record_size=limit).clean == [dict(zip(rows[0], row)) for row in rows[1:]]


def test_a_quote_inside_a_cell_does_not_mislead_the_cuts(table):
    reading = table("size,note\n" + '5" nail,"a\nb"\n' * 30, max_record_size=40)
    assert reading.parts > 10 and reading.clean == [{"size": '5" nail', "note": "a\nb"}] * 30


def test_tsv_may_have_no_quoting(table):
    reading = table('text\tn\n"Hi," he said\t1\n"open\t2\n', "a.tsv")
    assert reading.column("text") == ['"Hi," he said', '"open']


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2 ", "", "+3"], [1, -2, None, 3]),
        (["1", "2.5", "1e-05", ".5", "NaN", "-inf"], [1.0, 2.5, 1e-05, 0.5, float("nan"), float("-inf")]),
        (["true", "FALSE", ""], [True, False, None]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1,234,567", "12"], [1234567, 12]),
        ([str(2**70), "1"], [2**70, 1]),
        ([str(2**70), "1.5"], None),
        (["12", "007"], None),
        (["+4930123456", "+4940123456"], None),
        (["192.168.100.200", "10.100.100.100"], None),
        (["2310009E13", "5"], None),
        (["1e999", "5"], None),
        (["1_000", "５"], None),
        (["Nan", "Inf"], None),
        (["1", "true"], None),
        (["1.5", "2,5"], None),
        (["2024-01-31", "01/02/2024"], None),
        ([" spaces ", "", "NA"], None),
    ],
)
def test_a_column_takes_the_type_that_loses_nothing(table, cells, values):
    text = "key,x\n" + "".join(f'k,"{cell}"\n' for cell in cells)
    assert same(table(text).column("x"), values or cells)


@pytest.mark.parametrize(("late", "first"), [("007", "0"), ("0.5", 0.0), ("", 0)])
def test_the_last_row_of_the_last_file_counts_for_the_type(tmp_path, late, first):
    put(tmp_path / "1.csv", "k,x\n" + "".join(f"a,{number}\n" for number in range(500)))
    put(tmp_path / "2.csv", "x,k\n" + "1,a\n" * 500 + f"{late},a\n")
    assert same(read(tmp_path, max_record_size=200).column("x")[0], first)


def test_one_word_among_numbers_is_pointed_out_and_can_be_settled(table):
    text = "k,x\na,1\nb,n/a\nc,2.5\n"
    reading = table(text)
    assert reading.column("x") == ["1", "n/a", "2.5"] and reading.noted("a.csv, line 3")
    assert same(table(text, null=("n/a",)).column("x"), [1.0, None, 2.5])
    assert table(text, type={"x": "float"}).bad_places == [3]


def test_types_can_be_given(table):
    types = {"a": "str", "b": "int", "c": "decimal", "d": "date", "e": "datetime", "f": "bool"}
    (sample,) = table("a;b;c;d;e;f\n1;007;1,10;2024-01-31;2024-01-31 10:00Z;yes\n", type=types).clean
    moment = datetime.datetime(2024, 1, 31, 10, tzinfo=datetime.UTC)
    assert same(list(sample.values()), ["1", 7, decimal.Decimal("1.10"), moment.date(), moment, True])
    assert table("k,x\na,1.5\nb,2.0\nc,1_0\n", type={"x": "int"}).bad_places == [2, 4]
    with pytest.raises(ColumnError, match="Did you mean 'price'"):
        table(CLEAN, type={"prize": "str"})


def test_a_neighbouring_column_shows_the_decimal_mark(table):
    assert same(table("a;b;c\n1,234;1.234;0,5\n").clean, [{"a": 1.234, "b": 1234, "c": 0.5}])


@pytest.mark.parametrize(
    ("text", "cause", "options", "first"),
    [
        ("k;x\na;1,234\n", "'1,234' at line 2.*--decimal", {"decimal": ","}, {"k": "a", "x": 1.234}),
        ("k;x\na;1.234\n", "'1.234' at line 2.*--decimal", {"decimal": ","}, {"k": "a", "x": 1234}),
        ('k,x\na,"1,2"\n', "--type 'x=str'", {"type": {"x": "str"}}, {"k": "a", "x": "1,2"}),
        ("k\tx\n0.5\t1,2\n", "--type 'x=str'", {"type": {"x": "str"}}, {"k": 0.5, "x": "1,2"}),
        ('k,x\n1.234,"1,2"\n', "'1,2'", {"type": {"x": "str"}}, {"k": 1.234, "x": "1,2"}),
        ("a,b;c\nd,e;f\n", "--delimiter", {"delimiter": ";"}, {"a,b": "d,e", "c": "f"}),
        ("1,ann\n2,bob\n", "line 1 .*--names", {"names": ["n", "who"]}, {"n": 1, "who": "ann"}),
        (
            "ann,1990\nbob,1991\n",
            "--header-line 1",
            {"header_line": 0},
            {"column_1": "ann", "column_2": 1990},
        ),
        ("Who,,Size\na,b,c\nx,y,1\n", "--header-line", {"header_line": 2}, {"a": "x", "b": "y", "c": 1}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(table, text, cause, options, first):
    with pytest.raises(InputError, match=rf"a\.csv: .*{cause}"):
        table(text)
    assert same(table(text, **options).clean[0], first)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (",text\n0,a\n1,b\n", {"column_1": 0, "text": "a"}),
        ("land,2023,2024\nA,5,6\n", {"land": "A", "2023": 5, "2024": 6}),
        ("Sales, 2024\n\nname,n\nAnn,1\n", {"name": "Ann", "n": 1}),
        ("name,n\n\nAnn,\nBob,1\n", {"name": "Ann", "n": None}),
        ("0,1\n5,6\n", {"0": 5, "1": 6}),
        ("#id,name\n1,a\n2,b\n", {"#id": 1, "name": "a"}),
        ("text\na; b\nc; d\n", {"text": "a; b"}),
        ("name, town\nAnn,Rome,\nBob,Oslo,\n", {"name": "Ann", "town": "Rome"}),
        ("text\n\na\nb\n", {"text": "a"}),
        ('text\n""\nb\n', {"text": ""}),
        ("Staff list\nname,town\nAnn,Rome\nBob,Oslo\n", {"name": "Ann", "town": "Rome"}),
    ],
)
def test_the_header_is_recognised(table, text, first):
    assert table(text).clean[0] == first


@pytest.mark.parametrize(
    "text", ["text\nhello, world\nbye, now\n", "a,b\nx,y,z\nu,v,w\n", "a,b\n\n1,2,3\n4,5,6\n"]
)
def test_a_header_that_does_not_fit_is_never_taken_for_a_title(table, text):
    reading = table(text)
    assert not reading.samples and "--delimiter" in reading.bad[0][1]


def test_bad_rows_are_named_by_line_and_do_not_sway_the_types(table):
    reading = table('a,b\n1,"x\ny"\n2\nthree,x,y\n4,"x"y\n5,x\n6,"open\n7,x\n')
    assert reading.samples == [{"a": 1, "b": "x\ny"}, {"a": 5, "b": "x"}]
    assert reading.bad_places == [4, 5, 6, 8]
    assert "never closed" in reading.bad[-1][1] and "runs to line 9" in reading.bad[-1][1]


def test_amounts_keep_their_units_and_are_told(table):
    reading = table("id,price\n1,$5.50\n2,$7\n")
    assert reading.column("price") == ["$5.50", "$7"] and reading.noted("with its units, as in '$5.50'")


def test_a_row_of_the_wrong_width_is_shown(table):
    assert "this row has 1: '```'" in table("a,b\n1,2\n```\n").bad[0][1]


def test_repeated_names_are_numbered(table):
    reading = table("a,a,a_2,a\n1,2,3,4\n")
    assert reading.clean == [{"a": 1, "a_3": 2, "a_2": 3, "a_4": 4}] and reading.noted("['a_3', 'a_4']")


@pytest.mark.parametrize("limit", [60, 61, 62, 1 << 20])
def test_a_backslash_may_escape_quotes_as_spark_writes_them(table, limit):
    text = "id,text\n" + '1,"say \\"a,\nb\\""\n2,C:\\data\n3,"end\\\\"\n' * 9
    reading = table(text, max_record_size=limit)
    assert reading.column("text") == ['say "a,\nb"', "C:\\data", "end\\"] * 9 and reading.noted("backslash")
    assert table('id,text\n1,"C:\\"\n').column("text") == ["C:\\"]


def test_cells_of_several_lines_and_usual_headers_need_no_note(table):
    assert table('text\tlabel\n"one\ntwo\rthree"\tgood\n', "a.tsv").notes == []


def test_a_header_that_was_taken_for_a_title_is_shown(table):
    assert table("full name\nSmith,John\nLee,Ann\nRoe,Jo\n").noted("line 2: ['Smith', 'John']")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_lone_carriage_return_is_told(table, name):
    assert table("text\na\rb\nc\n", name).noted("lone carriage return")
    assert table("text\ra\rb\r", name).notes == table("text\r\na\r\nb\r\n", name).notes == []


def test_partition_folders_are_columns(tmp_path):
    put(tmp_path / "year=2023/part-00000.csv", "n\n1\n")
    put(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/part-00000.csv", "n\n2\n")
    assert read(tmp_path).clean == [{"n": 1, "year": 2023}, {"n": 2, "year": None}]


def test_a_cell_may_be_long(table):
    assert table(f'a,b\n1,"{"x" * 3_000_000}"\n2,y\n').column("a") == [1, 2]


def test_a_title_as_wide_as_the_table_is_not_taken_for_the_header(table):
    text = "Sales report, 2024\nid,name\n1,a\n"
    with pytest.raises(InputError, match=r"a title above line 2\. Give --header-line"):
        table(text)
    assert table(text, header_line=2).clean == [{"id": 1, "name": "a"}]


@pytest.mark.parametrize("title", ["People", "People, May", "People; May"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_is_found_above_a_table_with_no_numbers(table, title, delimiter):
    text = f"{title}\n" + "name,city,job\nAnn,Rome,cook\nBo,Oslo,vet\n".replace(",", delimiter)
    assert table(text).column("city") == ["Rome", "Oslo"]


def test_a_title_with_a_comma_does_not_hide_semicolons(table):
    assert table("Report, May\nname;x\nAnn;1,5\nBo;2,5\n").column("x") == [1.5, 2.5]


def test_a_word_above_two_columns_of_text_is_ambiguous(table):
    text = "People\nname;city\nAnn;Rome\n"
    with pytest.raises(InputError, match="--delimiter ',' for the first, or --header-line 2"):
        table(text)
    assert table(text, header_line=2).clean == [{"name": "Ann", "city": "Rome"}]
    assert table(text, delimiter=",").column("People") == ["name;city", "Ann;Rome"]


def test_files_whose_columns_or_folders_differ_are_told(tmp_path):
    put(tmp_path / "test/a.csv", "x,y\n1,2\n")
    put(tmp_path / "train/a.csv", "x\n1\n")
    reading = read(tmp_path)
    assert reading.noted("train/a.csv lacks the columns ['y']") and reading.noted("names are not kept")


def test_one_column_with_commas_in_it_is_told_the_way_out(table):
    text = "price\n1,5\n2,25\n"
    assert "--delimiter that it lacks, such as '|'" in table(text).bad[0][1]
    assert table(text, delimiter="|").column("price") == table(text, "a.tsv").column("price") == [1.5, 2.25]
