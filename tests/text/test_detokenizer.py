import random

import pytest

from headlong.inputs.text.detokenizer import Detokenizer


def stream(tokenizer, prompt, ids, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_characters_are_never_split(pair):
    tokenizer, _ = pair
    ids = tokenizer.encode("🦒龘", add_special_tokens=False)
    assert [piece for piece in stream(tokenizer, [], ids) if piece] == ["🦒", "龘"]
    assert stream(tokenizer, [], ids[:-1])[-1] == "\ufffd"


def test_a_token_that_ends_inside_a_character_gives_the_rest_at_once(smol):
    ids = smol.encode(" 🦒")
    assert smol.token_bytes(ids[0]).startswith(b" \xf0")
    assert stream(smol, [], ids)[0] == " "


def test_a_leading_space_is_dropped_only_where_it_opens_the_text(pieces):
    bos, the = pieces.encode("the")
    assert stream(pieces, [bos], [the, the]) == ["the", " the", ""]
    assert stream(pieces, [the] + [bos] * 100, [the]) == [" the", ""]


def test_invalid_bytes_do_not_pile_up(pieces):
    assert stream(pieces, [], [3 + 0xF0] * 50) == ["", *"\ufffd" * 50]


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_join_to_a_whole_decode(pair, skip):
    tokenizer, _ = pair
    rng = random.Random(0)
    pool = [*tokenizer.encode("the  ab 🦒龘é\ufffd"), 1, 2, 3 + ord(" "), 10**6]
    for _ in range(500):
        prompt = tokenizer.encode(rng.choice(["", " ", "the", "龘"]))
        ids = [rng.choice(pool) if rng.random() < 0.8 else rng.randrange(300) for _ in range(rng.randrange(12))]
        text = tokenizer.decode(prompt, skip_special_tokens=skip) + "".join(stream(tokenizer, prompt, ids, skip))
        assert text == tokenizer.decode(prompt + ids, skip_special_tokens=skip)
