"""The tokenizer answers transformers' calls as transformers does."""

import copy

import numpy as np
import pytest

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the café"}]
ANSWERED = [*CHAT, {"role": "assistant", "content": "It is"}]
TEMPLATE = "{{ bos_token }}{{ tools[0].name }} {{ colour }}{% for m in messages %} {{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("conversation", "options"),
    [
        (CHAT, {"tokenize": False, "add_generation_prompt": True}),
        (ANSWERED, {"tokenize": False}),
        (ANSWERED, {"continue_final_message": True, "return_dict": False}),
        (CHAT, {"add_generation_prompt": True}),
        ([CHAT, ANSWERED], {}),
        ([CHAT, ANSWERED], {"tokenize": False}),
        (CHAT, {"chat_template": TEMPLATE, "tools": [{"name": "f"}], "colour": "red", "tokenize": False}),
    ],
)
def test_apply_chat_template(smol, smol_oracle, conversation, options):
    assert smol.apply_chat_template(conversation, **options) == smol_oracle.apply_chat_template(conversation, **options)


def test_roles_and_the_template_can_be_set(smol, smol_oracle):
    def change(tokenizer):
        tokenizer.pad_token, tokenizer.unk_token_id = tokenizer.bos_token, tokenizer.eos_token_id
        tokenizer.chat_template = "{{ messages[1].content }}!"
        return tokenizer.pad_token_id, tokenizer.unk_token, tokenizer.apply_chat_template(CHAT, tokenize=False)

    assert change(copy.copy(smol)) == change(copy.deepcopy(smol_oracle))
    assert smol.pad_token == smol_oracle.pad_token and set(smol_oracle.all_special_tokens) <= {*smol.all_special_tokens}


def test_what_only_a_padded_batch_needs_is_refused(smol):
    with pytest.raises(TypeError, match="return_tensors"):
        smol.apply_chat_template(CHAT, return_tensors="pt")


@pytest.mark.parametrize(
    "call",
    [
        lambda t: (t("the café").input_ids, dict(t(["a", "the ab"], add_special_tokens=False))),
        lambda t: (t.tokenize("the café"), t.convert_ids_to_tokens(2), t.convert_ids_to_tokens(np.array([260, 1]))),
        lambda t: (t.convert_tokens_to_ids(["a", "no such token"]), t.convert_tokens_to_ids(t.eos_token)),
        lambda t: [t.batch_decode([[1, 260], np.array([261])], skip_special_tokens=skips) for skips in (True, False)],
        lambda t: (t.decode(260), t.decode(token_ids=np.int64(261), clean_up_tokenization_spaces=False)),
        lambda t: (
            t.encode("the café ab", truncation=True, max_length=3),
            t(["the café"], max_length=2, truncation=True).input_ids,
        ),
        lambda t: (len(t), t.vocab_size, t.get_vocab()),
        lambda t: [getattr(t, f"{role}_token{end}") for role in ("bos", "eos", "pad", "unk") for end in ("", "_id")],
    ],
    ids=["call", "to tokens", "to ids", "batch_decode", "one id", "truncation", "vocabulary", "roles"],
)
def test_other_methods(pair, call):
    ours, oracle = pair
    assert call(ours) == call(oracle)
