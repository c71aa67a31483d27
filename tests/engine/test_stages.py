"""Pipeline parallelism: micro-batches keep every stage busy."""

import pytest

from tests.engine.rig import Rig


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_each_stage_has_a_micro_batch_of_its_own(stages):
    rig = Rig(num_stages=stages, max_steps_in_flight=stages, max_num_seqs=12, num_pages=128, speculate="off")
    for seed in range(12):
        rig.submit([1, 2, seed % 5], 20, seed=seed)
    steps = [(rig.step(), rig.runner.in_flight) for _ in range(10 * stages)][-2 * stages :]
    assert [(len(rows), unread) for rows, unread in steps] == [(12 // stages, stages - 1)] * len(steps)
    assert {id for rows, _ in steps[-stages:] for id in rows} == set(range(12))
    rig.finish()


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    rig = Rig(num_stages=3, max_steps_in_flight=3, max_num_batched_tokens=4, max_logit_rows=4)
    rig.submit([1, 2, 3] * 8, 3)
    assert [(rig.step()[0], rig.runner.in_flight) for _ in range(3)] == [(4, 1), (4, 2), (4, 2)]
    rig.finish()
