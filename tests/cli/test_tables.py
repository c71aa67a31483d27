import json

import pytest

from headlong import OptionError
from headlong.cli.batch.lines import open_prompts

RECORDS = [
    {"id": "007", "prompt": 'Say "é", then; go', "max_tokens": 16, "temperature": 0.5},
    {"id": "b", "prompt": "Two words"},
]
QUOTED = '"Say ""é"", then; go"'
SAVED = {
    "plain.csv": f"id,prompt,max_tokens,temperature\n007,{QUOTED},16,0.5\nb,Two words,,\n",
    "excel.csv": f"\ufeffID;Prompt ;Max Tokens;Temperature;;\r\n007;{QUOTED};16;0,5;;\r\n;;;;;\r\nb;Two words;;;;\r\n",
    "pandas.csv": f",id,prompt,max_tokens,temperature\n0,007,{QUOTED},16.0,0.5\n1,,,,\n2,b,Two words,,\n",
    "r.csv": f'"","id","prompt","max_tokens","temperature"\n"1","007",{QUOTED},16,5e-01\n"2","b","Two words",NA,NA\n',
    "typed.csv": f"id, prompt, maxTokens, temperature\n007, {QUOTED}, 16 , .5\n\nb, Two words",
    "hinted.csv": f"sep=:\nid:prompt:max_tokens:temperature\n007:{QUOTED}:16:0.5\nb:Two words::\n",
    "titled.csv": f"My prompts,,,\n,,,\nid,prompt,max_tokens,temperature\n007,{QUOTED},16,0.5\nb,Two words,,\n",
    "extra.csv": f"url,id,prompt,prompt_id,max_tokens,temperature,step\nx,007,{QUOTED},1,16,0.5,1\ny,b,Two words,2,,,2",
    "joined.csv": f"id,prompt,max_tokens,temperature\n007,{QUOTED},16,0.5\n\ufeffid,prompt,max_tokens,temperature\n"
    "b,Two words,,\n",
    "pasted.csv": f"```csv\nid,prompt,max_tokens,temperature\n007,{QUOTED},16,0.5\nb,Two words,,\n```\n",
    "excel.tsv": f"id\tprompt\tmax_tokens\ttemperature\r\n007\t{QUOTED}\t16\t0.5\r\nb\tTwo words\t\t\r\n",
    "sheets.tsv": 'id\tprompt\tmax_tokens\ttemperature\r\n007\tSay "é", then; go\t16\t0.5\r\nb\tTwo words\t\t',
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        with open_prompts(tmp_path / name, None) as prompts:
            return {line.number: line.text for line in prompts}

    return read


def records(rows):
    return [json.loads(text) for text in rows.values()]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_lines(read, name):
    rows = read(SAVED[name], name)
    assert records(rows) == RECORDS
    assert list(rows.values()) == list(read(SAVED["plain.csv"]).values())  # by which a job resumes


def test_excels_unicode_text(read):
    assert records(read(SAVED["excel.tsv"], "a.txt", "utf-16")) == RECORDS


def test_rows_are_numbered_as_a_spreadsheet_shows_them(read):
    rows = read('id,prompt\r\n1," a\r\n\r\nb "\r\n\r\n2,NA\r\n')
    assert rows == {2: '{"id":"1","prompt":" a\\n\\nb "}', 4: '{"id":"2","prompt":"NA"}'}


def test_one_column_has_no_delimiter(read):
    assert records(read('prompt\na, b; c\n"d, ""e"""\n')) == [{"prompt": "a, b; c"}, {"prompt": 'd, "e"'}]


def test_google_sheets_leaves_quotes_bare_in_tsv(read):
    assert records(read('id\tprompt\n1\t"Hi," she said\n', "a.tsv")) == [{"id": "1", "prompt": '"Hi," she said'}]


def test_a_cell_may_be_long(read):
    assert records(read("prompt\n" + "a" * 200_000)) == [{"prompt": "a" * 200_000}]


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("messages", '[{"role": "user", "content": "Hi"}]', [{"role": "user", "content": "Hi"}]),
        ("messages", "[{'role': 'user', 'content': \"It's\"}]", [{"role": "user", "content": "It's"}]),
        ("logit_bias", "{7: -1.5}", {"7": -1.5}),
        ("stop", '["\\n", "a"]', ["\n", "a"]),
        ("stop", "[INST]", "[INST]"),
        ("stop", " 1", " 1"),
        ("choices", "['a' 'b']", "['a' 'b']"),
        ("ignore_eos", "TRUE", True),
        ("ignore_eos", "0", False),
        ("top_p", "\uff10\uff0e\uff15", 0.5),
        ("tool_choice", "none", "none"),
        ("early_stopping", "never", "never"),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("seed", "1.23457E+11", "1.23457E+11"),  # a spreadsheet has dropped digits
        ("max_tokens", "1.000", "1.000"),  # one, or a thousand
        ("max_tokens", "1,000", "1,000"),
    ],
)
def test_a_cell_is_read_as_its_field_needs_or_left_to_be_refused(read, name, cell, value):
    quoted = cell.replace('"', '""')
    [record] = records(read(f'prompt,{name}\na,"{quoted}"\n'))
    assert repr(record[name]) == repr(value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Why is the sky blue?\nName a prime.", "no header row"),
        ("text,kind\nHi,answer\nHo,prompt\nHa,answer", "no header row"),
        ("id,prompt\n1,a\n2,Hello, world", "row 3: it has more cells"),
        ('id,prompt\n1,"a\n2,b\n', "row 2: its double quotes do not match"),
        ('id\tprompt\n1\t"a\nb', "row 2: its double quotes do not match"),
        ("prompt,Prompt\na,b", "two columns for prompt"),
        ("prompt,temprature\na,0", "'temprature' .* did you mean temperature"),
        ("prompt,max_new_tokens\na,1", "did you mean max_tokens"),
        ("System prompt,prompt\na,b", "did you mean messages"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(read, text, problem):
    with pytest.raises(OptionError, match=problem):
        read(text)
