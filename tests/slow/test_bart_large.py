"""facebook/bart-large-cnn in float32, against transformers."""

from transformers import AutoTokenizer

from headlong import LLM, Request
from headlong.loader.files import locate_model
from tests.encoder_decoders import largest_gap, load, scored, search, tokens_of
from tests.features.oracle import greedy
from tests.models.oracle import TOLERANCE

ARTICLE = (
    "Engineers closed the old railway bridge in March after finding cracks in two of its iron beams. Trains now stop "
    "on either bank, and a bus carries passengers across the river by the road. The repairs will cost four million "
    "pounds and should be finished by the end of the year. Shop owners near the station say that their trade has "
    "fallen by a third. The company has promised to refund a month of travel to everyone with a season ticket."
)


def test_greedy_tokens_encoder_states_and_the_published_beam_search():
    model = load(folder := locate_model("facebook/bart-large-cnn", None, weights=True))
    source = AutoTokenizer.from_pretrained(folder).encode(ARTICLE)
    plain = Request(source, scored(30))
    # generation_config.json's settings, whose lengths count the start token
    rules = {"beam_width": 4, "min_tokens": 55, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    beams = Request(source, greedy(141, early_stopping=True, **rules))
    options = {"device": "cpu", "dtype": "float32", "speculate": "suffix", "num_speculative_tokens": 8}
    with LLM(folder, kv_cache_tokens=4096, **options) as llm:
        first, second = llm.generate([ARTICLE] * 2, [plain.params, beams.params])
        assert llm.stats().accepted_tokens > 10  # it copies from the article

    assert first.prompt_token_ids == source
    assert largest_gap(model, plain, first) < TOLERANCE
    assert tokens_of(first) == search(model, plain, min_length=0, no_repeat_ngram_size=0)
    assert tokens_of(second) == search(model, beams)
