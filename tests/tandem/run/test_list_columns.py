"""List columns come back whole from the journal, and from the turns of an unfinished episode."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from tandem.columns import LOGPROBS, ROUTES, SAMPLING_MASK, as_lists
from tandem.run.fence import Fence
from tandem.run.journal import Journal
from tandem.sample import Reply
from tests import tiny

LISTS = st.lists(st.lists(st.integers(0, 30000), max_size=5), min_size=1, max_size=6)


def columns_of(lists):
    flat, lengths = np.array([n for each in lists for n in each], int), np.array(list(map(len, lists)))
    return {name: as_lists(name, flat, lengths) for name in (SAMPLING_MASK, ROUTES)}


def as_plain(columns):
    return {name: values.tolist() for name, values in columns.items()}


@given(st.lists(LISTS, min_size=1, max_size=4))
def test_a_batch_keeps_its_lists_and_other_readers_see_integers(tmp_path_factory, by_sample):
    samples = [tiny.sample(response=[1] * len(each), columns=columns_of(each)) for each in by_sample]
    samples += [tiny.sample(), replace(samples[0], other_sequences=[samples[-1], tiny.sample()])]
    journal = Journal(Fence.take(folder := tmp_path_factory.mktemp("journal")))
    journal.write(1, samples)
    found, expected = (
        [as_plain(each.columns) for one in batch for each in one.sequences] for batch in (journal.read(1), samples)
    )
    assert found == expected
    assert pq.read_table(folder)[SAMPLING_MASK].to_pylist() == [*by_sample, None, by_sample[0]]


@given(LISTS)
def test_a_turn_keeps_its_lists(tmp_path_factory, lists):
    turns, size = Journal(Fence.take(tmp_path_factory.mktemp("turns"))).turns, len(lists)
    reply = Reply(np.ones(size, np.int32), columns_of(lists) | {LOGPROBS: np.zeros(size, np.float32)}, "stop", "1.0")
    turns.append(1, [((0, 0), "key", reply)])
    assert as_plain(turns.read(1)[0, 0]["key"].columns) == as_plain(reply.columns)
