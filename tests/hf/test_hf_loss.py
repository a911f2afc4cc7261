import copy
import inspect
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from hf_models import (
    CACHE,
    FAMILIES,
    VOCABULARY,
    assert_patch_changes_nothing,
    assert_same_training_step,
    exact_copy,
    gradients,
    make_batch,
    tiny_model,
)
from paths import FIXTURES
from placement import run_python
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpuops.hf import optimize, patch_loss

pytestmark = pytest.mark.filterwarnings("error:patch_loss")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(device, family, tied):
    # Every config gets a cap, which only Gemma 2 and 3 may apply.
    model = tiny_model(family, tie_word_embeddings=tied, final_logit_softcapping=1.5).to(device)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert_patch_changes_nothing(model, make_batch(device))


def test_another_librarys_class_on_top_of_the_patch_is_kept(device):
    model = tiny_model().to(device)
    reference = exact_copy(model)
    patch_loss(model, z_loss=1.0)
    model.__class__ = wrapper = type("Sharded", (type(model),), {})  # as FSDP2 does
    optimize(optimize(model))
    assert type(model).__mro__[1] is wrapper
    assert_same_training_step(model, reference, make_batch(device))


def test_head_with_bias_and_no_cap(device):
    model = tiny_model("gemma3_text", tie_word_embeddings=False)
    model.lm_head = torch.nn.Linear(16, VOCABULARY)
    assert_patch_changes_nothing(model.to(device), make_batch(device))


@pytest.mark.parametrize(
    "changes",
    [
        lambda ids: {"shift_labels": ids.flip(1)},
        lambda ids: {"shift_labels": ids.flatten()},
        lambda ids: {"num_items_in_batch": 40},
        lambda ids: {"num_items_in_batch": torch.tensor(40)},
        lambda ids: {"labels": ids.where(ids % 3 > 0, 5), "ignore_index": 5},
        lambda ids: {"labels": ids.cpu()},
        lambda ids: {"labels": ids[:, -3:], "logits_to_keep": 3},
        lambda ids: {"shift_labels": ids[:, :2].clone(), "logits_to_keep": torch.tensor([4, 1])},
        lambda ids: {"output_hidden_states": True, "use_cache": False},
    ],
)
def test_arguments_of_forward(device, changes):
    batch = make_batch(device)
    assert_patch_changes_nothing(tiny_model().to(device), batch | changes(batch["input_ids"]))


@pytest.mark.skipif(
    not hasattr(transformers.modeling_utils, "slice_logits_to_keep"),
    reason="this release of transformers has no 2-D logits_to_keep",
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("as_mask", [False, True])
def test_logits_to_keep_may_differ_by_sequence(device, family, as_mask):
    batch = make_batch(device)
    ids = batch["input_ids"]
    kept = ids % 2 > 0 if as_mask else torch.tensor([[4, 1], [0, 6], [2, 3]], device=device)
    batch |= {"logits_to_keep": kept, "shift_labels": ids[kept] if as_mask else ids.gather(1, kept)}
    assert_patch_changes_nothing(tiny_model(family).to(device), batch)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("keyword", sorted({CACHE, "past_key_values"}))
def test_the_loss_continues_from_a_cache(family, keyword):
    def loss(model):
        cache = transformers.DynamicCache()
        model(ids[:, :3], **{keyword: cache})
        output = model(ids[:, 3:], labels=ids[:, 3:], **{keyword: cache})
        assert output[CACHE] is cache and cache.get_seq_length() == 7
        return output.loss

    model, ids = tiny_model(family), make_batch()["input_ids"]
    assert_close(loss(patch_loss(copy.deepcopy(model))), loss(model))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_positional_arguments_and_tuples(family):
    model, batch = tiny_model(family), make_batch()
    expected = model(**batch, return_dict=False)
    names = list(inspect.signature(model.forward).parameters)
    in_order = [batch.get(name) for name in names[: names.index("labels") + 1]]
    output = patch_loss(model)(*in_order, return_dict=False)
    assert type(output) is tuple and len(output) == len(expected) == 3
    assert output[1] is None and type(output[2]) is type(expected[2])
    assert_close(output[0], expected[0])
    model.config.return_dict = False
    assert_close(model(**batch)[:2], output[:2])


@pytest.mark.parametrize("return_logits", [False, True])
def test_loss_options(device, return_logits):
    model, ids = tiny_model().to(device), make_batch(device)["input_ids"]
    weight = torch.rand(VOCABULARY) + 0.5
    logits = 3 * torch.tanh(exact_copy(model)(ids).logits[:, :-1] * 2 / 3)
    shared = {"ignore_index": int(ids[0, 1]), "label_smoothing": 0.1, "reduction": "none"}
    expected = F.cross_entropy(logits.mT, ids[:, 1:], weight.to(logits), **shared)
    patch_loss(model, weight=weight, softcap=3.0, logit_scale=2.0, chunk_rows=8, **shared)
    loss = model(ids, labels=ids, return_logits=return_logits).loss
    assert_close(loss, F.pad(expected, (0, 1)).float())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model = tiny_model().to(device)
    reference = exact_copy(model)
    patch_loss(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training_step(model, reference, make_batch(device) | {"use_cache": False})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_unpatched(device, dtype, autocast):
    model, batch = tiny_model().to(device, dtype).float(), make_batch(device)

    def step(model, enabled):
        with torch.autocast(device, dtype, enabled=enabled):
            loss = model(**batch).loss
        loss.backward()
        return loss, torch.cat([gradient.flatten() for gradient in gradients(model).values()])

    exact_loss, exact = step(exact_copy(model), False)
    model = model if autocast else model.to(dtype)
    _, unpatched = step(copy.deepcopy(model), autocast)
    loss, patched = step(patch_loss(model), autocast)
    assert_close(loss, exact_loss, rtol=torch.finfo(dtype).eps, atol=0)
    assert (patched - exact).norm() < 1.5 * (unpatched - exact).norm()


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen.add(getattr(result, "shape", None))
        return result


@pytest.mark.parametrize("training", [False, True])
def test_logits_are_never_made(training):
    def makes_logits(model):
        with Shapes() as shapes, torch.set_grad_enabled(training):
            model.train(training)(**make_batch())
        return bool(shapes.seen & {(3, 7, VOCABULARY), (21, VOCABULARY)})

    assert makes_logits(tiny_model())
    assert not makes_logits(patch_loss(tiny_model(), chunk_rows=4))


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_logits_on_request_and_generation(device, family):
    reference = tiny_model(family, final_logit_softcapping=1.5).to(device).eval()
    model, batch = patch_loss(copy.deepcopy(reference)), make_batch(device)
    expected, ids = reference(**batch), batch["input_ids"]
    both = model(**batch, return_logits=True)
    assert_close((both.loss, both.logits), (expected.loss, expected.logits))
    assert torch.equal(model(ids).logits, reference(ids).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=4) for each in (model, reference)))
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **settings)


@pytest.mark.parametrize("adapted", [False, True])
def test_saved_files_are_unchanged(tmp_path, adapted):
    model = peft.get_peft_model(tiny_model(), lora()) if adapted else tiny_model()

    def saved(folder):
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    before = saved(tmp_path / "before")
    patch_loss(model, weight=torch.ones(VOCABULARY))
    assert before and saved(tmp_path / "after") == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_independent(duplicate):
    model, batch = patch_loss(tiny_model(), z_loss=0.1), make_batch()
    expected, twin = model(**batch).loss, duplicate(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    output = twin(**batch)
    output.loss.backward()
    assert output.logits is None and output.loss == expected
    assert gradients(twin) and not gradients(model)


def test_a_model_pickled_by_an_earlier_release_keeps_its_patch():
    model = torch.load(FIXTURES / "patched_llama.pt", weights_only=False)
    # A newer transformers expects attributes that its own older pickles lack.
    for stored, fresh in zip(model.modules(), type(model)(model.config).modules(), strict=True):
        vars(stored).update(vars(fresh) | vars(stored))
    ids = make_batch()["input_ids"]
    logits = exact_copy(model)(ids).logits[:, :-1]
    output = model(ids, labels=ids)
    assert output.logits is None
    assert_close(output.loss, F.cross_entropy(logits.mT, ids[:, 1:], label_smoothing=0.3).float())


def test_patching_again_replaces_the_options_of_that_instance_only():
    model, other, batch = tiny_model(), patch_loss(tiny_model(), z_loss=0.1), make_batch()
    reference, others_loss = exact_copy(model), other(**batch).loss
    assert_same_training_step(patch_loss(patch_loss(model, z_loss=1.0)), reference, batch)
    assert other(**batch).loss == others_loss
    assert type(model)(model.config)(**batch).logits is not None


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_dispatch_hook_and_the_patch_both_run(patch_first):
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            output.loss = 2 * output.loss
            return output

    model, batch = tiny_model(), make_batch()
    expected = model(**batch).loss
    patch_loss(add_hook_to_module(patch_loss(model) if patch_first else model, Doubling()))
    assert_close(model(**batch).loss, 2 * expected)
    assert model(**batch).logits is None
    assert remove_hook_from_module(model)(**batch).logits is None


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("config", "runs_head"),
    [
        (lora(target_modules="all-linear"), False),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), False),
        (lora(target_modules=["q_proj", "lm_head"]), True),
        (lora(modules_to_save=["lm_head"]), True),
    ],
    ids=["lora", "prompt", "lora-on-head", "saved-head"],
)
def test_peft(device, config, runs_head, patch_first):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, copy.deepcopy(config)).to(device)

    model = tiny_model()
    reference = adapted(copy.deepcopy(model)).double()
    model = adapted(patch_loss(model)) if patch_first else patch_loss(adapted(model))
    if runs_head:
        with pytest.warns(UserWarning, match="lm_head is a peft"):
            assert_same_training_step(model, reference, make_batch(device))
    else:
        assert_same_training_step(model, reference, make_batch(device))


class RoundedLinear(torch.nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden, self.weight.mul(4).round() / 4)


class DoubledWeight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


@pytest.mark.parametrize(
    "alter",
    [
        lambda head: head.register_forward_hook(lambda _, inputs, logits: 2 * logits),
        lambda head: head.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda head: head.register_full_backward_hook(lambda _, into, out: (2 * into[0],)),
        lambda head: head.register_full_backward_pre_hook(lambda _, out: (2 * out[0],)),
        lambda head: setattr(head, "forward", lambda hidden: F.linear(-hidden, head.weight)),
        lambda head: setattr(head, "__class__", RoundedLinear),
        lambda head: setattr(head, "weight", DoubledWeight(head.weight.data)),
    ],
)
def test_a_head_that_does_more_is_run(device, alter):
    model = tiny_model("gemma2", final_logit_softcapping=1.5, tie_word_embeddings=False).to(device)
    reference = exact_copy(model)
    alter(patch_loss(model).lm_head)
    alter(reference.lm_head)
    with pytest.warns(UserWarning, match="lm_head .* held in full"):
        assert_same_training_step(model, reference, make_batch(device))


def test_a_hook_for_all_modules_sees_the_head():
    model = tiny_model()
    reference = exact_copy(model)

    def double_logits(module, _, result):
        return 2 * result if module in (model.lm_head, reference.lm_head) else result

    hook = torch.nn.modules.module.register_module_forward_hook(double_logits)
    with hook, pytest.warns(UserWarning, match="lm_head has hooks"):
        assert_same_training_step(patch_loss(model), reference, make_batch())


def test_subclasses_are_judged_by_their_forward():
    class Keeps(transformers.LlamaForCausalLM):
        pass

    class Overrides(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            return super().forward(**inputs)

    config = tiny_model().config
    assert_patch_changes_nothing(Keeps(config), make_batch())
    with pytest.raises(TypeError, match="Overrides"):
        patch_loss(Overrides(config))


def test_models_with_other_losses_are_refused_by_name():
    classifier = transformers.LlamaForSequenceClassification(tiny_model().config)
    for model in (tiny_model().model, classifier, torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match=f"{type(model).__name__} does"):
            patch_loss(model)


def test_other_patches_are_not_bypassed(monkeypatch):
    model = tiny_model()
    model.forward = lambda **inputs: None
    with pytest.raises(TypeError, match="replaced the forward of this LlamaForCausalLM"):
        patch_loss(model)

    model = patch_loss(tiny_model())
    model.loss_function = lambda **inputs: 0
    for use in (lambda: patch_loss(model), lambda: model(**make_batch())):
        with pytest.raises(TypeError, match="custom loss_function"):
            use()

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", lambda self: None)
    with pytest.raises(TypeError, match="test_hf_loss has replaced the forward"):
        patch_loss(tiny_model())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"label_smothing": 0.1}, TypeError, "got label_smothing"),
        ({"return_stats": True}, TypeError, "got return_stats"),
        ({"label_smoothing": 2.0}, RuntimeError, "label_smoothing between 0 and 1"),
        ({"weight": torch.ones(3)}, RuntimeError, "weight to have shape"),
        ({"softcap": 5.0}, ValueError, "already caps its logits at 30"),
        ({"logit_scale": 2.0}, ValueError, "already caps its logits at 30"),
    ],
)
def test_bad_options_leave_the_model_unpatched(options, error, message):
    model = tiny_model("gemma2")
    with pytest.raises(error, match=message):
        patch_loss(model, **options)
    assert type(model) is transformers.Gemma2ForCausalLM


def test_bad_calls_are_explained():
    with pytest.raises(ValueError, match=r"\[3, 2\] positions kept, got labels of shape \[3, 7\]"):
        patch_loss(tiny_model())(**make_batch(), logits_to_keep=2)
    for options in ({"reduction": "sum"}, {"normalizer": 3}):
        with pytest.raises(ValueError, match="num_items_in_batch"):
            patch_loss(tiny_model(), **options)(**make_batch(), num_items_in_batch=9)


def test_transformers_is_optional():
    result = run_python("""
        import sys, gpuops
        assert "transformers" not in sys.modules
        sys.modules["transformers"] = None
        import gpuops.hf
    """)
    assert "pip install '.[hf]'" in result.stderr.splitlines()[-1]
