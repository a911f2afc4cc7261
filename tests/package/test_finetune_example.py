import re

import finetune
import pytest
import torch
import transformers
from corpus import python_prose
from matplotlib.image import imread


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([python_prose()[:5000]], 300)
    tokenizer.save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("device", ["vulkan", "cpu", "cuda"][: 2 + torch.cuda.is_available()])
def test_both_runs_learn_alike_and_are_plotted(model_folder, tmp_path, capsys, device):
    plot = tmp_path / "plot.png"
    settings = f"--steps 12 --context 16 --learning-rate 0.01 --device {device}".split()
    finetune.main(["--model", model_folder, "--output", str(plot), *settings])
    printed = capsys.readouterr().out
    rows = re.findall(r"^(?:stock|optimized)((?: +[\d.]+){5})$", printed, re.MULTILINE)
    assert len(rows) == 2
    for row in rows:
        first_loss, last_loss, step_ms, _, _ = map(float, row.split())
        assert last_loss < first_loss - 0.3 and step_ms > 0
    assert float(re.search(r"at most (\S+)\.", printed)[1]) < 1e-5
    assert imread(plot).std() > 0.05


def test_random_weights_have_distilgpt2s_shape_and_load_nothing(monkeypatch):
    for loader in ("AutoConfig", "AutoTokenizer"):
        monkeypatch.delattr(finetune, loader)
    arguments = finetune.make_parser().parse_args(["--random-weights"])
    with torch.device("meta"):
        model = finetune.load_model(arguments)
    assert model.num_parameters() == 81_912_576
    tokens = finetune.load_tokens(arguments)
    assert len(set(tokens)) > 1000 and max(tokens) < model.config.vocab_size


def test_rare_words_share_the_last_number():
    assert finetune.number_words("b a, a a b c", 3) == [1, 0, 2, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "short.txt"], "needs 128 tokens, and has 2"),
        (["--text", "missing.txt"], "missing.txt"),
        (["--context", "2000"], "from 2 to 1024"),
        (["--steps", "0"], "at least 1"),
        (["--output", "missing/plot.png"], "no folder missing"),
        (["--model", "./bart"], "BartForCausalLM"),
    ],
)
def test_mistakes_are_explained_before_training(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("two words")
    transformers.BartConfig(decoder_layers=1).save_pretrained(tmp_path / "bart")
    with pytest.raises(SystemExit, match="2"):
        finetune.main(["--random-weights", *options])
    assert message in capsys.readouterr().err
