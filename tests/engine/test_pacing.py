"""Steps stay short while a stream waits for them."""

import pytest

from tests.engine.rig import Rig


@pytest.mark.parametrize("fields", [{"width": 24}, {"beams": 24}], ids=str)
def test_samples_and_beams_take_turns_beside_another_requests_stream(fields):
    rig = Rig(max_rows_beside_streams=4, max_num_seqs=32, num_pages=256)
    rig.submit([1], 30, streaming=True)
    rig.submit([2], 6, **fields)
    steps = rig.finish()
    assert max(rows[1] for rows in steps) == 16 and all(rows[0] == 1 for rows in steps)


def test_a_stream_does_not_pace_its_own_call():
    rig = Rig(max_rows_beside_streams=4, max_num_seqs=32, num_pages=256)
    rig.submit([1], 4, streaming=True, width=24, fairness_key="call")
    rig.step()
    rig.submit([2] * 25, fairness_key="call")
    assert rig.step() == {0: 24, 1: 25}


def test_a_prompt_beside_a_stream_gets_fewer_rows_as_its_context_grows():
    rig = Rig(max_rows_beside_streams=24, doubling_context=24, max_model_len=96, num_pages=64)
    rig.submit([1], 30, streaming=True)
    rig.step()
    rig.submit([2] * 80)
    assert [rig.step()[1] for _ in range(6)] == [24, 12, 10, 9, 8, 8]


def test_samples_of_a_long_prompt_take_shorter_turns():
    rig = Rig(max_rows_beside_streams=24, doubling_context=60, max_num_seqs=32, num_pages=256)
    rig.submit([1], 30, streaming=True)
    rig.submit([2] * 20, 6, width=24)
    assert max(rows.get(1, 0) for rows in rig.finish()[1:]) == 12
