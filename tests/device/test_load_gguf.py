"""`hf.load` on GGUF files."""

import copy
import pickle

import gguf
import numpy
import pytest
import torch
import transformers
from gguf_models import MODELS, PACKED, byte_tokenizer, packed_and_expanded, small_model
from hf_models import FLOAT32
from loading import IDS, assert_refused, load, logits_of
from torch.testing import assert_close

import gpuops
from benchmarks.device.gguf_files import Kind, write_gguf
from gpuops import hf
from gpuops.hf._loading.gguf_blocks import unpacked
from gpuops.nn._formats import FORMATS

pytestmark = pytest.mark.filterwarnings("error:(load|optimize|patch_loss):UserWarning")


@pytest.mark.parametrize("kind", PACKED)
def test_a_decoder_gives_the_gguf_packages_values_for_any_bits(kind):
    block, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = torch.randint(256, (700, 3, size), dtype=torch.uint8)
    with numpy.errstate(all="ignore"):
        exact = torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), Kind[kind]))
    fields = FORMATS[kind.lower()].packed(*unpacked(kind.lower(), blocks.to("vulkan")))
    found = torch.ops.gpuops._dequantize(fields, kind.lower(), 3 * block).cpu()
    is_normal = exact.isfinite() & ((exact == 0) | (exact.abs() >= torch.finfo().tiny))
    assert is_normal.float().mean() > 0.9 and torch.equal(found[is_normal], exact[is_normal])
    assert torch.equal(found.isfinite(), exact.isfinite())


@pytest.mark.parametrize("model_type", MODELS)
def test_a_float_file_gives_the_model_that_was_written(tmp_path, model_type):
    model = small_model(model_type)
    loaded = load(write_gguf(tmp_path / "model.gguf", model, tokenizer=byte_tokenizer()))
    assert_close(
        dict(loaded.named_parameters()), dict(model.named_parameters()), check_device=False
    )
    assert_close(logits_of(loaded), logits_of(model), **FLOAT32)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_file_gives_what_its_values_do(tmp_path, model_type, captures):
    files = packed_and_expanded(tmp_path, small_model(model_type), ["Q4_K", "Q6_K", "Q4_K"])
    model, reference = map(load, files)
    assert sum(each.nbytes for each in model.state_dict().values()) < 1.15 * files[0].stat().st_size
    assert model.num_parameters() == reference.num_parameters()
    assert_close(logits_of(model), logits_of(reference), **FLOAT32)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (
        each.generate(IDS[:1].to("vulkan"), **options) for each in (model, reference)
    )
    assert_close(found.logits, expected.logits, **FLOAT32)
    assert len(captures) == 2
    expected = reference.state_dict()
    assert_close(hf.dequantize(model).state_dict(), expected, rtol=0, atol=0)


def test_a_prompt_without_matrices_quantizes_every_input_but_the_heads(tmp_path, tune):
    tune({"matmul.extensions": 0, "matmul.dots": 1})
    packed, _ = packed_and_expanded(tmp_path, small_model("llama"), ["Q4_K"])
    model = copy.deepcopy(hf.load(packed))
    x = torch.randn(20, model.config.hidden_size).bfloat16().to("vulkan")
    has_dots = "integer_dot" in gpuops.current_device().features
    for layer, expected in (model.model.layers[0].mlp.up_proj, has_dots), (model.lm_head, False):
        with gpuops.profile() as profile, torch.no_grad():
            layer(x)
        assert ("matmul_dots" in {each.name for each in profile.kernels}) == expected


@pytest.mark.parametrize("is_flan", [False, True])
def test_a_t5_gets_its_activation_and_its_own_head(tmp_path, is_flan):
    sizes = {"d_model": 256, "d_ff": 256, "num_layers": 2, "num_heads": 4, "vocab_size": 258}
    flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if is_flan else {}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **flan)).eval()
    if is_flan:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(258, 256) / 16)
    else:
        unused = torch.nn.Embedding(32, 4)
        model.decoder.block[0].layer[1].EncDecAttention.relative_attention_bias = unused
    floats = load(write_gguf(tmp_path / "model.gguf", model, tokenizer=byte_tokenizer()))
    packed, expanded = map(load, packed_and_expanded(tmp_path, model, ["Q4_K"]))
    hf.dequantize(copy.deepcopy(packed)).save_pretrained(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved")
    for pair in (floats, model), (packed, expanded), (saved, expanded):
        ids = [IDS.to(each.device) for each in pair]
        logits = [m(x, decoder_input_ids=x).logits.cpu() for m, x in zip(pair, ids, strict=True)]
        assert_close(*logits, **FLOAT32)


def test_the_spare_keys_of_layers_that_share_are_left_out(tmp_path):
    model = small_model("gemma4_text")
    model.model.layers[3].self_attn.k_proj = torch.nn.Linear(256, 128, bias=False)
    loaded = load(write_gguf(tmp_path / "model.gguf", model, tokenizer=byte_tokenizer()))
    assert_close(logits_of(loaded), logits_of(model), **FLOAT32)


@pytest.mark.parametrize(
    ("model_type", "ends"), [("qwen3", [259, 257, 258]), ("gpt_oss", [259, 258])]
)
def test_generation_stops_where_a_turn_ends(tmp_path, model_type, ends):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<turn|>"])
    tokenizer.add_special_tokens({"eos_token": "<|return|>"})
    model = small_model(model_type, vocab_size=260)
    loaded = load(write_gguf(tmp_path / "model.gguf", model, tokenizer=tokenizer))
    assert loaded.generation_config.eos_token_id == ends


def test_a_falcon_whose_rows_transformers_would_mix_up_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9}
    config = transformers.FalconConfig(**sizes, new_decoder_architecture=True, num_kv_heads=2)
    path = write_gguf(tmp_path / "model.gguf", transformers.FalconForCausalLM(config))
    assert_refused(path, "a Falcon with several heads of keys", config=config)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return packed_and_expanded(tmp_path_factory.mktemp("gguf"), small_model("qwen3_moe"))


def test_every_type_in_one_file_gives_what_transformers_expands(files):
    sizes = {"moe_intermediate_size": 256}  # it leaves that out
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        files[0].parent, gguf_file=files[0].name, **sizes
    )
    assert_close(
        logits_of(load(files[0].parent, gguf_file=files[0].name)), logits_of(stock), **FLOAT32
    )


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_packed_and_tied(tmp_path, copied):
    model = load(packed_and_expanded(tmp_path, small_model("llama"), ["Q4_K"])[0])
    other = copied(model)
    assert other.model.embed_tokens.table is other.lm_head is not model.lm_head
    assert hf.explain(other) == hf.explain(model) and logits_of(other).equal(logits_of(model))


def test_casts_and_moves_keep_the_weights(files):
    model = hf.load(files[0])
    assert model.dtype == logits_of(model).dtype == torch.bfloat16 and not model.training
    model, reference = load(files[0]), load(files[1])
    assert_close(logits_of(model.cpu()), logits_of(reference), **FLOAT32)
    assert logits_of(model.to("vulkan", torch.float16)).dtype == torch.float16


def test_a_split_file_is_read_whole(tmp_path):
    _, whole = packed_and_expanded(tmp_path, small_model("qwen3"), ["Q8_0"], split_max_tensors=9)
    parts = sorted(tmp_path.glob("packed-*"))
    assert len(parts) == 3
    assert_close(logits_of(load(parts[1])), logits_of(load(whole)), **FLOAT32)
    with pytest.raises(ValueError, match="only a part of a model"):
        load(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_rare_type_is_expanded_at_a_stated_cost(tmp_path):
    packed, expanded = packed_and_expanded(tmp_path, small_model("qwen3_moe"), ["IQ2_XXS", "Q4_0"])
    with pytest.warns(UserWarning, match=r"no decoder for.*IQ2_XXS.*[\d,]{9} more bytes"):
        assert_close(logits_of(load(packed)), logits_of(load(expanded)), **FLOAT32)


def test_another_head_is_new(files):
    model = load(
        files[0],
        auto_class=transformers.AutoModelForSequenceClassification,
        num_labels=3,
        pad_token_id=0,
    )
    assert logits_of(model).shape == (2, 3)


@pytest.mark.parametrize("kept", [0, 3, 100, 3000, -100])
def test_a_file_that_is_cut_short_is_refused(files, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(files[0].read_bytes()[:kept])
    assert_refused(tmp_path / "cut.gguf", "cut.gguf is cut short.*download it again")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"blk.1.attn_q_norm", b"blk.1.attn_z_norm", "no place for the file's blk.1.attn_z_norm"),
        (b"qwen3moe", b"qwen9moe", "cannot make a config of this qwen9moe file"),
        (
            b"block_count\4\0\0\0\2",
            b"block_count\4\0\0\0\3",
            "lacks 11 of the model's weights, .*layers.2",
        ),
        (b"expert_count\4\0\0\0\4", b"expert_count\4\0\0\0\5", r"to be \[5, 256\]"),
    ],
)
def test_an_inconsistent_file_is_refused(files, tmp_path, old, new, message):
    (tmp_path / "odd.gguf").write_bytes(files[0].read_bytes().replace(old, new))
    assert_refused(tmp_path / "odd.gguf", message)


def test_frequencies_of_an_unknown_formula_need_the_models_config(tmp_path):
    rotation = MODELS["llama"]["rope_parameters"] | {"high_freq_factor": 16.0}
    model = small_model("llama", rope_parameters=rotation)
    path = write_gguf(tmp_path / "model.gguf", model)
    assert_refused(path, "rope_freqs.weight fits no rotary scaling")
    assert_close(logits_of(load(path, config=model.config)), logits_of(model), **FLOAT32)


def test_a_model_that_cannot_fit_is_refused(files, monkeypatch):
    monkeypatch.setattr(torch.vulkan, "mem_get_info", lambda _: (1000, 2000))
    monkeypatch.setattr(torch.vulkan, "memory_reserved", torch.vulkan.memory_allocated)
    assert_refused(
        files[0], r"need 1,\d+,\d+ bytes, and vulkan:0 has 1,000 free", torch.OutOfMemoryError
    )


def test_options_that_cannot_apply_are_refused(files):
    assert_refused("owner/model/file.gguf", "pass gguf_file", FileNotFoundError)
    assert_refused(files[0], "leave out bits", bits=4)
    assert_refused(files[0], "goes onto one vulkan device", device_map="cpu")
    with pytest.raises(TypeError, match="already quantized"):
        hf.quantize(load(files[0]))


def test_saving_says_what_to_do(files, tmp_path):
    with pytest.raises(ValueError, match=r"call hf.dequantize\(model\)"):
        load(files[0]).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
