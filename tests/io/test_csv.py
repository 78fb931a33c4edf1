"""Reading CSV files as people save them, and writing them back as typed."""

import csv
import datetime as dt
import gzip
import io
import random
import zipfile

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.io.formats import open_reader, open_writer, read_table
from gpuimpute.io.options import ReadOptions


@pytest.fixture
def save(tmp_path):
    def save(content, name="in.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def refill(path, fills, n_bytes=2**20, **options):
    """The file's bytes after each column's gaps are set to one value."""
    output = path.with_name("out.csv")
    with (
        open_reader(path, ReadOptions(**options)) as source,
        open_writer(str(output), source) as write,
    ):
        for chunk in source.chunks(n_bytes):
            columns = [
                pc.fill_null(column, pa.scalar(fills[name], column.type))
                if name in fills
                else column
                for name, column in zip(source.schema.names, chunk.table.columns, strict=True)
            ]
            write(chunk, pa.table(columns, schema=source.schema))
    return output.read_bytes()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b\n1.5,x\n{a},y\n2.5,{b}\n", {}),
        ("\ufeffa,b\r\n1.5,x\r\n{a},y\r\n2.5,{b}\r\n", {}),
        ("a,b\r1.5,x\r{a},y\r2.5,{b}", {}),
        ("a;b\n1.5;x\n{a};y\n2.5;{b}\n", {}),
        ("a\tb\n1.5\tx\n{a}\ty\n2.5\t{b}\n", {}),
        ("a|b\n1.5|x\n{a}|y\n2.5|{b}\n", {}),
        ("a b\n1.5 x\n{a} y\n2.5 {b}\n", {"sep": " "}),
        ("a, b\n1.5, x\n{a}, y\n2.5, {b}\n", {}),
        ("\n\na,b\n\n1.5,x\n  \n{a},y\n2.5,{b}\n\n\n", {}),
        ("a;b\n1,5;x\n{a};y\n2,5;{b}\n", {"decimal": ","}),
        ("Survey, 2024\n\na,b\n1.5,x\n{a},y\n2.5,{b}\n", {"skip_rows": 1}),
        ("a,b\n1.5,x\n{a},y\n2.5,{b}\n", {"encoding": "utf-16"}),
        ("Survey\na;b\n1.5;x\n{a};y\n2.5;{b}\n", {}),
        ("Survey,\n,\na,b\n1.5,x\n{a},y\n2.5,{b}\n", {}),
        ("Survey, 2024\n\na;b\n1.5;x\n{a};y\n2.5;{b}\n", {}),
        ("\ufeffsep=;\r\na;b\r\n1.5;x\r\n{a};y\r\n2.5;{b}\r\n", {}),
        ("a,b\n1.5,x\n{a},y\n2.5,{b}\n,\nSource: ONS, 2024\n* estimated,\n", {}),
    ],
)
@pytest.mark.parametrize("n_bytes", [1, 2**20])
@pytest.mark.filterwarnings("ignore:The notes below")
def test_every_dialect_reads_the_same_and_changes_only_the_gaps(save, text, options, n_bytes):
    encoding = options.get("encoding", "utf-8")
    path = save(text.format(a="", b="NA").encode(encoding))
    table = read_table(path, ReadOptions(**options))
    assert table.to_pydict() == {"a": [1.5, None, 2.5], "b": ["x", "y", None]}
    expected = text.format(a="1.8".replace(".", options.get("decimal", ".")), b="x")
    assert refill(path, {"a": 1.8341, "b": "x"}, n_bytes, **options) == expected.encode(encoding)


def test_observed_cells_are_written_as_typed(save):
    text = "code,price,size,n\n007,1.50,1e3,+4\n{},{},{},{}\n012,2.25,2.5E-1, 5 \n"
    path = save(text.format("", "", "", ""))
    assert read_table(path)["code"].to_pylist() == ["007", None, "012"]
    filled = refill(path, {"code": "007", "price": 1.9, "size": 12.3456, "n": 4})
    assert filled.decode() == text.format("007", "1.90", "12.35", "4")


@pytest.mark.parametrize(
    ("observed", "fill", "written"),
    [
        (["3750.0", "3800.0"], 3771.4, "3771.0"),
        (["0.00001", "0.00009"], 4.26e-5, "0.00004"),
        (["1.25e-30", "9e-30"], 4.5678e-30, "4.57e-30"),
        (["1e300", "3e300"], 2e300, "2e+300"),
        (["-0.4", "0.4"], -0.01, "0.0"),
        (["9007199254740993", "9007199254740997"], 9007199254740995, "9007199254740995"),
        (["TRUE", "FALSE"], False, "FALSE"),
        (["true", "false"], True, "true"),
        (["2024-01-01", "2024-03-01"], dt.date(2024, 2, 3), "2024-02-03"),
        (["2024-01-01 10:00"], dt.datetime(2024, 1, 2, 3, 4, 40), "2024-01-02 03:05"),
        (["2024-01-01T10:00:00.50"], dt.datetime(2024, 1, 2), "2024-01-02T00:00:00.00"),
        (
            ["2024-01-01T10:00:00+02:00"],
            dt.datetime(2024, 1, 2, tzinfo=dt.UTC),
            "2024-01-02T02:00:00+02:00",
        ),
        (['"$1,200.00"', "$5.50"], 1234.567, '"$1,234.60"'),
        (["$5", "($7)", "-$3"], -2, "-$2"),
        (["12%", "7.5%"], 9.87, "9.9%"),
        (['"1 200,5 €"', '"7 €"'], 1000.0, "1 000 €"),
        (['"1,200"', "950"], 1100, '"1,100"'),
        (['"1,5"', '"2,25"'], 1.8, '"1,8"'),
        (["18.10.2024", "01.02.2024"], dt.date(2024, 3, 4), "04.03.2024"),
        (["10/18/2024", "1/2/2024"], dt.date(2024, 3, 4), "3/4/2024"),
        (["18/10/24 9:05", "01/02/24 13:00"], dt.datetime(2024, 3, 4, 7), "04/03/24 7:00"),
        (["18 Oct 2024", "01 May 2024"], dt.date(2024, 3, 4), "04 Mar 2024"),
        (["01-May-24", "18-Oct-24"], dt.date(2024, 3, 4), "04-Mar-24"),
        (['"May 1, 2024"', '"June 18, 2024"'], dt.date(2024, 3, 4), '"March 4, 2024"'),
        (["09:30", "17:05"], dt.time(8, 3, 40), "08:04"),
        (["9:30:00", "17:05:10"], dt.time(8, 3, 40), "8:03:40"),
        (["27:15", "-0:30"], dt.timedelta(hours=25), "25:00"),
        (["100:00:00.50", "02:00:00"], dt.timedelta(seconds=-61.257), "-00:01:01.26"),
        (["1:20", "1:40"], "1:20", "1:20"),
        (["2024/01/02"], dt.date(2024, 3, 4), "2024/03/04"),
        (["0001-01-01", "9999-12-31"], dt.date(1, 1, 2), "0001-01-02"),
        (["0001-01-01 00:00", "9999-12-31 23:59"], dt.datetime(9999, 12, 31), "9999-12-31 00:00"),
        (['"x"', '"y"'], "y", '"y"'),
        (["x", '"say ""a,b"""'], 'say "a,b"', '"say ""a,b"""'),
        ([' "x"', ' "y"'], '"y"', '"""y"""'),
    ],
)
def test_a_fill_is_spelled_like_its_column(save, observed, fill, written):
    text = "k,v\n" + "".join(f"1,{cell}\n" for cell in observed)
    assert refill(save(text + "1,\n"), {"v": fill}).decode() == f"{text}1,{written}\n"


def test_flags_read_grouped_digits_and_local_dates(save):
    text = "sum;day;k\n1.234,50;31.01.2024;1\n999,00;01.02.2024;1\n"
    options = {"decimal": ",", "thousands": ".", "date_format": "%d.%m.%Y"}
    path = save(text + ";;1\n")
    assert read_table(path, ReadOptions(**options)).slice(0, 2).drop_columns("k").to_pydict() == {
        "sum": [1234.5, 999.0],
        "day": [dt.date(2024, 1, 31), dt.date(2024, 2, 1)],
    }
    filled = refill(path, {"sum": 1000.26, "day": dt.date(2024, 1, 31)}, **options)
    assert filled.decode() == text + "1.000,30;31.01.2024;1\n"


@pytest.mark.parametrize("seed", range(8))
def test_splicing_agrees_with_the_standard_library_on_awkward_text(save, seed):
    rng = random.Random(seed)
    words = ["", "", "a", "b,c", 'd"e', "f\ng", "h\r\n\r\ni", ",", '"', "é;,,ü"]
    rows = [["p", "q,r", "s\nt"], *([rng.choice(words) for _ in range(3)] for _ in range(60))]
    buffer = io.StringIO(newline="")
    csv.writer(buffer, quoting=csv.QUOTE_ALL if seed % 2 else csv.QUOTE_MINIMAL).writerows(rows)
    fills = dict(zip(rows[0], ["b,c", "f\ng", "a"], strict=True))
    written = refill(save(buffer.getvalue()), fills, n_bytes=40 * seed + 1).decode()
    expected = [[c or f for c, f in zip(row, fills.values(), strict=True)] for row in rows]
    assert list(csv.reader(io.StringIO(written, newline=""))) == expected


def test_markers_are_gaps_and_are_counted_but_none_is_a_value(save):
    markers = ["", "NA", "N/A", "NaN", "null", "?", "#N/A"]
    path = save("a,b\n1,None\n" + "".join(f"{marker},{marker}\n" for marker in markers))
    with open_reader(path) as source:
        assert source.markers == dict.fromkeys(markers, 2)
        assert source.read().to_pydict() == {"a": [1] + [None] * 7, "b": ["None"] + [None] * 7}


def test_na_replaces_the_markers(save):
    table = read_table(save("land,n\nNA,-999\nDE,3\n,4\n"), ReadOptions(na=("-999",)))
    assert table.to_pydict() == {"land": ["NA", "DE", None], "n": [None, 3, 4]}


def test_a_column_is_typed_from_all_its_rows(save, monkeypatch):
    monkeypatch.setattr("gpuimpute.io.delimited.reader.CHUNK_BYTES", 64)
    table = read_table(save("a,b,c\n" + "1,,1\n" * 50 + "1.5,x,01\n"))
    assert table.schema.types == [pa.float64(), pa.string(), pa.string()]


def test_repeated_and_blank_names_are_kept_in_the_file(save):
    path = save('"",a,a,a.1\n1,2,3,4\n2,,3,4\n')
    assert read_table(path).column_names == ["Unnamed: 0", "a", "a.2", "a.1"]
    assert refill(path, {"a": 2}) == b'"",a,a,a.1\n1,2,3,4\n2,2,3,4\n'


def test_a_file_without_a_header(save):
    path = save("\ufeff1.5,x\n,y\n")
    assert refill(path, {"V1": 1.5}, header=False).decode() == "\ufeff1.5,x\n1.5,y\n"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


NUMBERS = "".join(f"{k},{k}.5\n" for k in range(30))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (f"k,x\n\n{NUMBERS}1,oops\n", "a.csv", r"'x'.*row 31 \(line 33\) has 'oops'.*--na oops"),
        (f"k,x\n{NUMBERS}1,inf\n", "a.csv", "'x'.*'inf'.*--na inf"),
        ("k,x\n" + "1,-\n" * 99 + NUMBERS, "a.csv", "'x'.*--na -"),
        ("a;b\n1,500;x\n2,250;y\n", "a.csv", "--decimal ,.*--thousands ,"),
        ("a;b\n1,5;x\n2.5;y\n", "a.csv", "decimal mark"),
        ("a,b\n$5,x\n€7,y\n", "a.csv", "not all in one unit"),
        ("a,b\n5%,x\n0.07,y\n", "a.csv", "not all in one unit"),
        ("x\n1,5\n2,5\n", "a.csv", "decimal commas.*--sep"),
        (",".join(["a"] * 40_000) + "\n", "a.csv", "40,000 columns"),
        ("d\n" + "2024-01-01\n" * 20 + "2024-02-30\n", "a.csv", "row 21.*'2024-02-30'"),
        ("a;b, kg\nx;1,5\ny;2,5\n", "a.csv", "could be ',' or ';'.*--sep"),
        ('a,b\n1,"x\ny"\n3,4,5\n', "a.csv", "line 4: 3 cell"),
        ('a,b\n1,"x\n2,y\n', "a.csv", "line 2.*not closed"),
        ("a,b\n1,café\n".encode("cp1252"), "a.csv", "--encoding"),
        ("a,b\n1,2\n".encode("utf-16"), "a.csv", "--encoding"),
        ("a,b\n1,2\n".encode("utf-16-le"), "a.csv", "--encoding"),
        ("", "a.csv", "is empty"),
        ("a,b\n\n", "a.csv", "no rows"),
        (zipped({"xl/workbook.xml": ""}), "a.xlsx", "workbook"),
        (zipped({"a.csv": "", "b.csv": ""}), "a.zip", "holds 2 files"),
        (gzip.compress(f"k,x\n{NUMBERS}".encode())[:-20], "a.csv.gz", "Cannot read"),
        (gzip.compress(b"a,b\n1,2\n"), "a.csv", r"gzip.*\.gz"),
        ("a,b\n1,2\n", "a.parquet", "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(save, content, name, message):
    with pytest.raises(InputError, match=message):
        read_table(save(content, name))


def test_categorical_is_the_way_out_of_a_stray_word(save):
    path = save("children\n0\n1\n2\n3+\n")
    with pytest.raises(InputError, match="--categorical children"):
        read_table(path)
    table = read_table(path, ReadOptions(categorical=("children",)))
    assert table["children"].to_pylist() == ["0", "1", "2", "3+"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t\n11\n12\n13\n14\nPC 17\nA/5\nW 9\n", "mixes numbers with words"),
        ("d\n01/02/2024\n03/02/2024\n", "--date-format"),
        ("x\n" + "".join(f"{k}.5 mm\n" for k in range(30)), "units"),
        ("1.5,x\n2.5,y\n", "--no-header"),
        ("k,n\na,1\nb,2\nTotal,3\n", "totals below the table"),
        ("k,n\na,1\nTotal,1\nb,2\nTotal,2\n", "holds sums"),
        ("a,b\n1,2\n3\n", "end early, first at line 3"),
        ("a;b\n950;x\n1.020;y\n", "--thousands \\."),
        ("k,n,m\na,1,2\nb,2,3\nSource: ONS,,\n", "notes below the table"),
        ("k,n,m\na,1,2\nb,2,3\nONS,,\n", "if it is a note"),
    ],
)
def test_a_doubtful_reading_is_never_silent(save, text, message):
    with pytest.warns(GpuImputeWarning, match=message):
        read_table(save(text))


@pytest.mark.filterwarnings("ignore:.*end early")
@pytest.mark.parametrize(
    ("text", "written"),
    [
        ('"a","b"\n"r1",1,5\n"r2",NA,6\n', '"a","b"\n"r1",1,5\n"r2",1,6\n'),
        ("b,a\n5,1,\n6,,\n", "b,a\n5,1,\n6,1,\n"),
        ("b,c,a\r\n5,x,1\r\n6\r\n7,y", "b,c,a\r\n5,x,1\r\n6,,1\r\n7,y,1"),
        ('a\tb\n1\t5\n"\t\t"\t6\n', "a\tb\n1\t5\n1\t6\n"),
    ],
    ids=["row names", "closing separators", "short rows", "a quoted separator as a gap"],
)
def test_rows_of_another_length_than_the_header(save, text, written):
    assert refill(save(text), {"a": 1}).decode() == written


def test_one_column_settles_how_the_others_are_meant(save):
    table = read_table(save("a;b;c;d\n1,5;1.020;25/01/2024;03/04/2024\n2;950;;\n")).to_pylist()[0]
    assert (table["b"], table["d"]) == (1020, dt.date(2024, 4, 3))


def test_a_numeric_marker_matches_by_value_and_an_unmet_one_is_named(save):
    path = save("a,b,c\n-99.00,-9.9E+01,099\n1.50,2,x\n-990,3,y\n")
    with pytest.warns(GpuImputeWarning, match="--na 99 matches no cell"):
        table = read_table(path, ReadOptions(na=["-99", "99"]))
    assert [column.null_count for column in table.columns] == [1, 1, 0]


@pytest.mark.parametrize(
    ("cells", "is_kept"),
    [
        ("ZA NA US", True),
        ('"south" "NA" "north"', True),
        ('"ZA" NA "US"', False),
        ("south NA north", False),
    ],
)
def test_na_is_a_value_among_codes_or_in_quotes(save, cells, is_kept, recwarn):
    path = save("k,land\n" + "".join(f"NA,{cell}\n" for cell in cells.split()) + "1,\n")
    assert [column.null_count for column in read_table(path).columns] == [3, 2 - is_kept]
    assert len(recwarn) == is_kept
    assert read_table(path, ReadOptions(na=["NA"]))["land"].null_count == 2
