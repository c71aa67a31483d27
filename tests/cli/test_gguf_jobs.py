from tests.models.gguf_files import BYTE_VOCABULARY, convert, write


def test_a_job_resumes_with_a_renamed_file_but_not_with_another_template_or_weights(command, tiny_model, tmp_path):
    values, tensors = convert(tiny_model)
    values |= BYTE_VOCABULARY
    (tmp_path / "in").write_text("one\ntwo")
    files = "--input", tmp_path / "in", "--output", tmp_path / "out.jsonl"

    def run(name, values, tensors):
        model = write(tmp_path / name, values, tensors, split_max_tensors=12)
        return command("generate", model, *files, "--max-tokens", 2, "--device", "cpu", "--threads", 1)

    assert run("a.gguf", values, tensors).status == 0
    results = (tmp_path / "out.jsonl").read_text()
    assert len(results.splitlines()) == 2
    assert run("b.gguf", values, tensors).status == 0
    last = list(tensors)[-2]
    for refusal in (
        run("c.gguf", values | {"tokenizer.chat_template": values["tokenizer.chat_template"].upper()}, tensors),
        run("d.gguf", values, tensors | {last: -tensors[last]}),
    ):
        assert refusal.status != 0
        assert "another GGUF file" in refusal.err
    assert (tmp_path / "out.jsonl").read_text() == results
