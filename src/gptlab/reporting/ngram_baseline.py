"""The losses of count-based n-gram models on a run's corpus, as a reference for the networks."""

from gptlab.analysis.study import Run
from gptlab.config.parsing import parse_config
from gptlab.config.schema import DataConfig
from gptlab.data.corpus import find_local_corpus
from gptlab.data.kneser_ney import compute_kneser_ney_loss
from gptlab.data.token_cache import get_or_build_entry
from gptlab.data.tokens import prepare_dataset
from gptlab.errors import GptlabError


def compute_ngram_baselines(run: Run) -> dict[str, float]:
    """Return nats per token by model name. Kneser-Ney needs the corpus, and no `init_from`."""
    assert run.result
    bigram = run.config.get("data.tokenizer") == "char" and run.result.bigram_loss
    losses = {"count-based bigram": bigram} if bigram else {}
    try:
        data = parse_config(DataConfig, run.directory.read_config()["data"], "data.")
        if run.config["init_from"] or not find_local_corpus(data, run.result.data_hash):
            return losses
        dataset = prepare_dataset(data)
        order = 4 if data.tokenizer in ("bpe", "pretrained") else 6 if data.lines else 7
        inputs = dataset.train, dataset.validation, dataset.tokenizer.vocab_size, order
        key = [dataset.corpus.hash, dataset.tokenizer.hash]
        _, loss = get_or_build_entry("kneser-ney", key, lambda _: compute_kneser_ney_loss(*inputs))
    except GptlabError:
        return losses
    return losses | {f"Kneser-Ney {order}-gram": loss}
