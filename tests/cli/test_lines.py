import json
import os
from pathlib import Path

import pytest

from headlong import OptionError
from headlong.cli.batch.lines import open_prompts


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.txt", format=None, encoding=None):
        (tmp_path / name).write_bytes(content)
        with open_prompts(tmp_path / name, format, encoding) as prompts:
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


def test_undecodable_bytes_spoil_only_their_line(read):
    content = "a\ncafé\nb\ufffd\n".encode().replace("é".encode(), b"\xe9")
    assert [not line.encoding_problem for line in read(content)[1]] == [True, False, True]


@pytest.mark.parametrize("text", ["a +AGE- b", "~{<:Ky2;S{#,~}", "\x1b$B$3$s\x1b(B", "<meta charset='latin1'> é", "Ã©"])
def test_utf_8_is_never_taken_for_another_encoding(read, text):
    assert read(text.encode())[1] == [(1, text)]


@pytest.mark.parametrize(("text", "encoding"), [("naïve £5", "windows-1252"), ("Привет", "cp1251"), ("日本", "cp932")])
def test_a_code_page_is_never_guessed_but_can_be_named(read, text, encoding):
    content = f"prompt\na\n{text}\n".encode(encoding)
    with pytest.raises(OptionError, match=r"line 3: .* --input-encoding"):
        read(content, "a.csv")
    assert read(content, "a.csv", encoding=encoding) == read(content.decode(encoding).encode(), "a.csv")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize(("name", "encoding"), [("a.json", "utf-8"), ("a.jsonl", "utf-8-sig"), ("a", "utf-16")])
def test_an_array_reads_the_same_in_any_layout(read, name, encoding, indent):
    items = [{"prompt": "é  \n]", "seed": 2**64 - 1}, "text", None]
    format, lines = read(json.dumps(items, indent=indent, ensure_ascii=False).encode(encoding), name)
    assert format == "json"
    assert lines == [(1, '{"prompt":"é  \\n]","seed":18446744073709551615}'), (2, '{"prompt":"text"}'), (3, "null")]


def test_an_array_on_one_long_line_is_read_in_pieces_that_change_nothing(read):
    text = "\ufeff" * 200_000
    [line] = read(json.dumps([text], ensure_ascii=False).encode(), "a.json")[1]
    assert json.loads(line.text) == {"prompt": text}


def test_one_object_may_span_lines(read):
    assert read(b'{\n  "prompt": "a"\n}')[1] == [(1, '{"prompt":"a"}')]


@pytest.mark.parametrize(
    ("content", "name", "given", "format"),
    [
        (b'\n {"prompt": "a"}', "a.txt", None, "jsonl"),
        (b'{"prompt": "a"}', "a.txt", "text", "text"),
        (b"{name} went home", "a.txt", None, "text"),
        (b"[INST] Hello", "a", None, "text"),
        (b"damaged", "A.JSONL", None, "jsonl"),
        (b"a,b", "a.csv", "text", "text"),
        (b"id,prompt\n1,a", "a", None, "csv"),
        (b"Prompt\tnotes\na\tb", "a.txt", None, "csv"),
        (b"Be quick, prompt, and kind", "a.txt", None, "text"),
        (b"prompt\na", "a.txt", None, "text"),
    ],
)
def test_format(read, content, name, given, format):
    assert read(content, name, given)[0] == format


@pytest.mark.parametrize(
    ("content", "name", "problem"),
    [
        (b"", "a.txt", "holds no prompts"),
        (b"\r\n \n", "a.jsonl", "holds no prompts"),
        (b"[ ]", "a.json", "holds no prompts"),
        (b"prompt,id\n,\n", "a.csv", "holds no prompts"),
        (b'[\n{"prompt": "a"},\n{"prompt": NaN}]', "a.json", "in line 3, at 'NaN"),
        (b'[{"prompt": "a"}', "a.json", "truncated"),
        (b'["a", "b"] is a list of', "a.txt", "--input-format text"),
        (b'{\n"prompt": "a"\n}\n{\n"prompt": "b"\n}', "a.txt", "nor one object on each line"),
        (b"PK", "a.xlsx", "save it as CSV"),
        ("a\nb".encode("utf-16")[:-1], "a.txt", "not valid text"),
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
