import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tenfold_saber.baselines import Factor, Rank, Schedule, Threshold
from tenfold_saber.decoding import decode
from tenfold_saber.saber import DreamSaber, PaperSaber, Saber

TRACE = [
    [0.90, 0.60, 0.50, 0.40, 0.30, 0.20, 0.10, 0.15],
    [0.95, 0.70, 0.80, 0.78, 0.40, 0.30, 0.20, 0.25],
    [0.96, 0.85, 0.55, 0.90, 0.88, 0.86, 0.50, 0.40],
    [0.97, 0.90, 0.92, 0.91, 0.60, 0.93, 0.95, 0.70],
    [0.98, 0.92, 0.94, 0.93, 0.89, 0.95, 0.96, 0.80],
]


class ScriptedPredictor:
    """Gives token 1 the scripted confidences, one list per pass. The mask token has the highest logit."""

    mask_id, device = 0, torch.device("cpu")

    def __init__(self, confidences):
        self.confidences = confidences

    def __call__(self, ids, attention_mask, positions):
        top = torch.tensor(self.confidences.pop(0) if len(self.confidences) > 1 else self.confidences[0])[:, None]
        return torch.cat([torch.full_like(top, 9), top, ((1 - top) / 40).expand(-1, 40)], 1).log()[None]


class HashPredictor:
    """Returns random logits that depend only on a row's unpadded tokens."""

    mask_id, device = 0, torch.device("cpu")

    def __init__(self, sharpness):
        self.sharpness, self.row_count = sharpness, 0

    def __call__(self, ids, attention_mask, positions):
        self.row_count += len(ids)
        seeds = [hash(tuple(row_ids[mask].tolist())) % 2**32 for row_ids, mask in zip(ids, attention_mask, strict=True)]
        logits = [torch.randn(positions.shape[1], 5, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return self.sharpness * torch.stack(logits)


def trace_decoding(decoder, confidences):
    (result,) = decode(ScriptedPredictor(list(confidences)), [[7, 7]], len(confidences[0]), decoder, trace=True)
    assert result.passes == len(result.trace_steps) and set(result.tokens) == {1}
    return [(step.committed, step.remasked) for step in result.trace_steps]


@pytest.mark.parametrize(
    ("decoder_class", "thresholds"),
    [(Saber, [1, 0.75, 0.77, 0.855, 0.885714]), (PaperSaber, [1, 0.9, 0.79, 0.866, 0.886667])],
)
def test_commits_and_thresholds_match_worked_example(decoder_class, thresholds):
    recorded_taus = []

    class RecordingDecoder(decoder_class):
        def compute_tau(self, step):
            recorded_taus.append(super().compute_tau(step))
            return recorded_taus[-1]

    assert trace_decoding(RecordingDecoder(), TRACE) == [
        ([0, 1], [1]),
        ([2, 3], [0]),
        ([0, 1, 4, 5], [2]),
        ([2, 6], [4]),
        ([4, 7], []),
    ]
    assert [tau.item() for tau in recorded_taus] == approx(thresholds, abs=1e-6)


def test_remask_count_per_variant():
    sizes = torch.tensor([2, 8, 9, 16, 17])
    assert [decoder_class().count_remasks(sizes).tolist() for decoder_class in (Saber, PaperSaber, DreamSaber)] == [
        [1, 1, 2, 2, 3],
        [1, 1, 1, 2, 2],
        [1, 1, 2, 2, 3],
    ]


def test_dream_remasks_least_probable_and_averages_first_commits():
    assert trace_decoding(DreamSaber(), TRACE)[:3] == [([0, 1], [1]), ([2, 3], [3]), ([1, 3, 4, 5], [2])]
    confidences = [[0.9, 0.5, 0.1, 0.1, 0.1], [0.9, 0.99, 0.2, 0.1, 0.1], [0.9, 0.99, 0.6, 0.6, 0.6]]
    committed, _ = trace_decoding(DreamSaber(), confidences)[2]
    assert committed == [2, 3, 4]


def test_new_block_remasks_earlier_block_but_not_newly_visible_positions():
    confidences = [[0.9, 0.8, 0.8, 0.1, 0.1, 0.1]] * 2 + [[0.9, 0.9, 0.9, 0.5, 0.4, 0.3]]
    assert trace_decoding(Saber(block=3), confidences)[:4] == [([0, 1], [1]), ([1, 2], []), ([3, 4], [0]), ([0, 5], [])]


def test_ablations_disable_remasking_and_adaptive_threshold():
    assert trace_decoding(Saber(backtrack=False), TRACE)[:2] == [([0, 1], []), ([2, 3], [])]
    assert {len(committed) for committed, _ in trace_decoding(Saber(threshold=1), TRACE)} == {2}


def test_baselines_commit_expected_positions_and_counts():
    def count_commits(decoder, confidences=TRACE[2]):
        return [len(committed) for committed, _ in trace_decoding(decoder, [confidences])]

    assert [position for (position,), _ in trace_decoding(Schedule(), [TRACE[2]])] == [0, 3, 4, 5, 1, 2, 6, 7]
    assert [position for (position,), _ in trace_decoding(Schedule(block=4), [TRACE[2]])] == [0, 3, 1, 2, 4, 5, 6, 7]
    assert count_commits(Schedule(tokens=3), [0.5] * 7) == [3, 2, 2]
    assert count_commits(Threshold(threshold=0.87)) == [3, 1, 1, 1, 1, 1]
    assert count_commits(Factor()) == [5, 1, 1, 1]


def test_rank_criterion_determines_first_commit():
    class TwoPositionPredictor(ScriptedPredictor):
        def __call__(self, *_):
            return torch.tensor([[[0, 0.5, 0.49, 0.01, 0, 0], [0, 0.4, 0.15, 0.15, 0.15, 0.15]]]).log()

    first_commits = [
        decode(TwoPositionPredictor([]), [[1]], 2, Schedule(rank=rank), trace=True)[0].trace_steps[0].committed
        for rank in list(Rank)[:3]
    ]
    assert first_commits == [[0], [0], [1]]


blocks = st.none() | st.integers(1, 9)
decoders = st.one_of(
    *(
        st.builds(decoder_class, blocks, st.integers(1, 5), st.integers(1, 9), st.booleans())
        for decoder_class in (Saber, PaperSaber, DreamSaber)
    ),
    st.builds(Schedule, blocks, st.sampled_from(Rank), st.integers(1, 4)),
    st.builds(Threshold, blocks),
    st.builds(Factor, blocks),
)


@given(
    decoders,
    st.integers(1, 20),
    st.sampled_from([0, 1, 50]),
    st.sampled_from([0, 1.0]),
    st.lists(st.lists(st.integers(0, 4), max_size=5), min_size=1, max_size=4),
)
def test_decoding_terminates_and_is_batch_invariant(decoder, length, sharpness, temperature, prompts):
    model = HashPredictor(sharpness)
    batch_results = decode(model, prompts, length, decoder, temperature, trace=True)
    assert model.row_count == sum(result.passes for result in batch_results)  # a finished row costs nothing
    for prompt, result in zip(prompts, batch_results, strict=True):
        assert result.passes <= length == len(result.tokens) and 0 not in result.tokens
        assert decode(model, [prompt], length, decoder, temperature, trace=True) == [result]
