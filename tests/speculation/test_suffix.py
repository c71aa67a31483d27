import pytest

from headlong.speculation.suffix import Index, SuffixDrafter
from tests.speculation.sequences import propose, sequence_of


def proposal_for(text, max_nodes=64):
    return propose(SuffixDrafter(across_requests=False), sequence_of(text), max_nodes)


def first_tokens(proposal):
    return [token for token, parent in zip(proposal.tokens, proposal.parents, strict=True) if parent < 0]


def test_a_repeat_is_continued_as_far_as_there_is_room():
    proposal = proposal_for([*range(20), 0, 1, 2], max_nodes=5)
    assert (proposal.tokens, proposal.parents) == ([3, 4, 5, 6, 7], [-1, 0, 1, 2, 3])
    assert proposal_for(range(20)) is None


def test_the_more_frequent_continuation_ranks_first():
    assert first_tokens(proposal_for([10, 1, 5, 11, 1, 6, 12, 1, 6, 13, 1, 6, 14, 1, 7, 15, 1, 7, 16, 1])) == [6, 7, 5]


def test_a_long_match_outranks_frequent_short_ones():
    assert first_tokens(proposal_for([3, 2, 1, 5, 11, 1, 6, 12, 1, 6, 13, 3, 2, 1])) == [5, 6]


def test_the_output_is_indexed_as_it_grows():
    drafter, sequence = SuffixDrafter(across_requests=False), sequence_of([1, 2])
    assert propose(drafter, sequence) is None
    sequence.tokens += [7, 8, 9, 7]
    assert propose(drafter, sequence).tokens == [8, 9, 7]


def test_the_index_forgets_old_text_and_bounds_the_matches():
    index = Index(generation_size=100)
    for token in range(1000):
        index.extend([token])
    assert next(token for token in range(1000) if any(index.matches([token]))) in range(750, 900)
    index.extend([5] * 1000)
    matches = list(index.matches([5] * 1000))
    assert 0 < len(matches) <= 24 and max(match.length for match in matches) == 24


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("across_requests", [False, True])
def test_other_requests_are_a_source_only_if_opted_in_and_finished(across_requests, finished):
    drafter = SuffixDrafter(across_requests=across_requests)
    for output in ([7, 8, 9], [20, 21]):
        earlier = sequence_of([1])
        earlier.tokens, earlier.finished = [1, *output], finished
        propose(drafter, earlier)
        drafter.release(earlier)
    proposal = propose(drafter, sequence_of([2, 7]))
    assert (proposal and proposal.tokens) == ([8, 9] if across_requests and finished else None)


def finish(drafter, tokens, salts):
    sequence = sequence_of(tokens[:1], salts=salts)
    sequence.tokens, sequence.finished = tokens, True
    drafter.release(sequence)


def test_other_requests_are_a_source_only_under_the_same_salts():
    drafter = SuffixDrafter(across_requests=True)
    finish(drafter, [1, 7, 8, 9], {0: b"key", 1: b"ann"})
    assert propose(drafter, sequence_of([2, 2, 7], salts={0: b"key", 2: b"ann"})).tokens == [8, 9]
    for salts in ({}, {0: b"key"}, {0: b"key", 1: b"bob"}):
        assert propose(drafter, sequence_of([2, 7], salts=salts)) is None


def test_the_salts_that_were_used_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr("headlong.speculation.suffix._SHARED_TOKENS", 100)
    drafter = SuffixDrafter(across_requests=True)
    for salt in range(50):
        finish(drafter, [1, 7, 8], {0: bytes([salt])})
    known = [salt for salt in range(50) if propose(drafter, sequence_of([7], salts={0: bytes([salt])}))]
    assert known == list(range(30, 50))


def test_a_prediction_is_drafted_from_its_start_and_found_again_after_an_edit():
    drafter, sequence = SuffixDrafter(across_requests=False), sequence_of([1, 2], prediction=list(range(10, 20)))
    assert propose(drafter, sequence, 3).tokens == [10, 11, 12]
    sequence.tokens += [10, 11, 99, 15]
    assert propose(drafter, sequence, 3).tokens == [16, 17, 18]
