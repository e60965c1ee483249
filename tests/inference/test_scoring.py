import math

import pytest
import torch
from configs import BLOCK, VOCAB, make_random_model

from gptlab.data.batches import TOKENS_PER_BATCH
from gptlab.data.tokenizers import CharTokenizer
from gptlab.data.tokens import encode_texts
from gptlab.inference import scoring

TEXT = CharTokenizer("\nabcdefghié", lines=False)
LINES = CharTokenizer("abcdefghé", lines=True)


def score_token_by_token(model, sequence, strided):
    """Each target on its own, from the window that the definition gives it."""
    loss_sum = 0.0
    for target in range(1, len(sequence)):
        start = (target - 1) // BLOCK * BLOCK
        if strided:
            start = max(0, math.ceil((target - BLOCK) / (BLOCK // 2)) * (BLOCK // 2))
        logits = model(torch.tensor([sequence[start:target]]))[0, -1]
        loss_sum -= logits.log_softmax(0)[sequence[target]].item()
    return loss_sum


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("at_once", [1, 20, 4096])
@pytest.mark.parametrize("lines", [False, True])
def test_the_score_is_the_sum_over_every_token(monkeypatch, lines, at_once, strided):
    monkeypatch.setitem(TOKENS_PER_BATCH, "cpu", at_once)
    model = make_random_model("gpt", {})
    if lines:
        texts = ["abc", "é", "defghabcdefghabcdéf", "hhgg"]
        sequences = [[0, *LINES.encode(text).tolist(), 1] for text in texts]
        size = sum(len(text.encode()) + 1 for text in texts)
    else:
        texts = ["abcé\nfed" * 4 + "ghi"]
        sequences, size = [TEXT.encode(texts[0]).tolist()], len(texts[0].encode()) - 1
    split = encode_texts(texts, LINES if lines else TEXT, lines)
    loss_sum = sum(score_token_by_token(model, sequence, strided) for sequence in sequences)

    found = scoring.score_split(model, split, VOCAB, BLOCK, strided)
    assert found.loss == pytest.approx(loss_sum / sum(len(s) - 1 for s in sequences))
    assert found.bits_per_byte == pytest.approx(loss_sum / math.log(2) / size)
    shares = [
        scoring.score_split(model, split, VOCAB, BLOCK, strided, (rank, 3)) for rank in range(3)
    ]
    assert sum(share.nats for share in shares) == pytest.approx(loss_sum)
