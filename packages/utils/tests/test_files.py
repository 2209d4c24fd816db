import pytest

from peergrad.utils import UsageError, read_text_file


def test_marks_and_line_ends_are_left_out(tmp_path):
    (tmp_path / "a file").write_bytes("\ufeff é\r\nb\r\n".encode())
    assert read_text_file("note", tmp_path / "a file") == "é\nb"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"\xe9", "not UTF-8 text"),
        ("ab".encode("utf-16-le"), "not UTF-8 text"),
        ("ab".encode("utf-16"), "not UTF-8 text"),
        (b"a" * 65537, "is over"),
    ],
    ids=["missing", "empty", "binary", "unmarked", "utf-16", "large"],
)
def test_a_file_that_is_of_no_use_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=f"the note {tmp_path}/file.*{cause}"):
        read_text_file("note", tmp_path / "file")
