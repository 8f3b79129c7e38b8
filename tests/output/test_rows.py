import io

import pytest

from headtally import Result
from headtally.output.rows import RowWriter, build_columns, build_row, format_table_line


@pytest.mark.parametrize(
    ("output_format", "warning", "expected"),
    [
        ("jsonl", None, '{"source": "a", "count": 2.0, "error": null, "warning": null}\n'),
        ("jsonl", "dark", '{"source": "a", "count": 2.0, "error": null, "warning": "dark"}\n'),
        ("csv", "dark", "source,count,error,frame,time,warning\na,2.00,,,,dark\n"),
        ("table", None, "    count  source\n      2.0  a\n"),
        ("table", "dark", "    count  source\n      2.0  a  warning: dark\n"),
    ],
)
def test_warning_is_written_in_every_format(output_format, warning, expected):
    stream = io.StringIO()
    writer = RowWriter(stream, output_format, build_columns((), timed=True))
    writer.write(build_row(Result("a", 2.0, warning=warning)))
    assert stream.getvalue() == expected


def test_table_line_has_the_intervals():
    row = {"source": "a.jpg", "count": 10.0, "low": 7.0, "high": 14.5, "zones": {"gate": 4.0}}
    line = format_table_line(row | {"zone_low": {"gate": 2.0}, "zone_high": {"gate": 6.5}})
    assert line == "     10.0  a.jpg  90% interval: 7.0 to 14.5  gate: 4.0 [2.0 to 6.5]"
