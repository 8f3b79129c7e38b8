import subprocess
import sys

import pytest

from headtally.files import replace_atomically, write_file

WRITER = """
import sys
from pathlib import Path
from headtally.files import replace_atomically
with replace_atomically(Path(sys.argv[1])) as temporary:
    temporary.write_text("new")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs advisory locks")
@pytest.mark.parametrize("is_killed", [True, False])
def test_next_write_deletes_a_temporary_file_only_if_its_writer_died(tmp_path, is_killed):
    target = tmp_path / "first.txt"
    target.write_text("old")
    command = [sys.executable, "-c", WRITER, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert len(list(tmp_path.glob(".*.partial.txt"))) == 1
        if is_killed:
            writer.kill()
            writer.wait()
        write_file(tmp_path / "second.txt", "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.txt", "second.txt"]
    assert target.read_text() == ("old" if is_killed else "new")


def test_failed_write_keeps_the_old_file_and_unrelated_partial_files(tmp_path):
    contents = {"rows.csv": "old", ".download.partial": "unrelated"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ZeroDivisionError), replace_atomically(tmp_path / "rows.csv") as temporary:
        temporary.write_text(str(1 / 0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents
