import os
from pathlib import Path

import pytest

from headlong import OptionError
from headlong.cli.batch.lines import open_prompts


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.txt", format=None):
        (tmp_path / name).write_bytes(content)
        with open_prompts(tmp_path / name, format) as prompts:
            lines = list(prompts)
            assert list(prompts) == lines
        return prompts.format, lines

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_every_way_of_saving_reads_the_same(read, encoding, mark, newline):
    content = mark + newline.join(["café", "", " \t", "  日本\u2028語 🙂 "])
    assert read(content.encode(encoding)) == ("text", [(1, "café"), (4, "  日本\u2028語 🙂 ")])


def test_joined_files(read):
    assert read("\ufeffa\r\n\ufeffb\r\n\x1a".encode())[1] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("content", "valid"),
    [
        ("a\ncafé\nb\ufffd\n".encode().replace("é".encode(), b"\xe9"), [True, False, True]),
        ("a\nb".encode("utf-16")[:-1], [True, False]),
    ],
)
def test_undecodable_bytes_spoil_only_their_line(read, content, valid):
    assert [line.is_text for line in read(content)[1]] == valid


@pytest.mark.parametrize(
    ("content", "name", "given", "format"),
    [
        (b'\n {"prompt": "a"}', "a.txt", None, "jsonl"),
        (b'{"prompt": "a"}', "a.txt", "text", "text"),
        (b"{name} went home", "a.txt", None, "text"),
        (b"[INST] Hello", "a", None, "text"),
        (b"damaged", "A.JSONL", None, "jsonl"),
        (b"a,b", "a.csv", "text", "text"),
    ],
)
def test_format(read, content, name, given, format):
    assert read(content, name, given)[0] == format


@pytest.mark.parametrize(
    ("content", "name", "problem"),
    [
        (b"", "a.txt", "holds no prompts"),
        (b"\r\n \n", "a.jsonl", "holds no prompts"),
        (b'[{"prompt": "a"}]', "a.json", "no array"),
        (b'{\n  "prompt": "a"\n}', "a.txt", "each object on one line"),
        (b"prompt,id\na,1", "a.csv", "is a table"),
        (b"\x1f\x8b\x08\x00\x00", "a.jsonl.gz", "not a text file"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(read, content, name, problem):
    with pytest.raises(OptionError, match=problem):
        read(content, name)


def test_a_pipe_can_be_read_twice():
    reading, writing = os.pipe()
    os.write(writing, b"a\nb\n")
    os.close(writing)
    with open_prompts(Path(f"/dev/fd/{reading}"), None) as prompts:
        assert list(prompts) == list(prompts) == [(1, "a"), (2, "b")]
    os.close(reading)
